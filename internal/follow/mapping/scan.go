package mapping

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/preheat/preheat/internal/source"
)

type node = source.ExplainedNode

// scan is one use of a table in a plan. The scans of a table's partitions are one scan.
type scan struct {
	// alias is how conditions name the scan; empty if that is ambiguous.
	alias string
	// table is what a lookup reads, and leaves are the tables whose changes the stream reports.
	table  *source.Table
	leaves []*source.Table
	// nodes lead from the plan's root to the scan's own node.
	nodes []*node
	// equalities are the scan's own conditions, with its column first.
	equalities [][2]operand

	// keyColumns holds, by the index of a key column, the scan's column that equals it.
	keyColumns map[int]string
	// link is set once a scan without all key columns is connected to one that has them.
	link *link
}

// planScans is what a walk of the plan has found.
type planScans struct {
	tables []*source.Table
	scans  []*scan
	// joins holds, for each join, the nodes from the plan's root to it.
	joins [][]*node
	// aliasCounts counts the nodes and the groups of partitions by their alias, without the suffix that makes it unique.
	aliasCounts map[string]int
}

var aliasSuffixPattern = regexp.MustCompile(`_\d+$`)

func trimAliasSuffix(alias string) string { return aliasSuffixPattern.ReplaceAllString(alias, "") }

func findScans(root *node, tables []*source.Table) (*planScans, error) {
	p := &planScans{tables: tables, aliasCounts: map[string]int{}}
	if err := p.visitNode([]*node{root}); err != nil {
		return nil, err
	}
	for _, s := range p.scans {
		if s.table.Kind == "p" && p.aliasCounts[s.alias] > 1 {
			s.alias = ""
		}
	}
	return p, nil
}

func (p *planScans) visitNode(nodes []*node) error {
	current := nodes[len(nodes)-1]
	if partitions := p.mergePartitions(nodes); partitions != nil {
		p.scans = append(p.scans, partitions)
		p.aliasCounts[partitions.alias]++
		return nil
	}
	p.aliasCounts[trimAliasSuffix(current.Alias)]++
	if current.Relation != "" {
		s := p.newScan(nodes)
		if s == nil {
			return fmt.Errorf("the query reads %s.%s, whose changes are not in PostgreSQL's log", current.Schema, current.Relation)
		}
		p.scans = append(p.scans, s)
	}
	if current.JoinType != "" {
		p.joins = append(p.joins, nodes)
	}
	for i := range current.Children {
		if err := p.visitNode(append(slices.Clip(nodes), &current.Children[i])); err != nil {
			return err
		}
	}
	return nil
}

func (p *planScans) findTable(predicate func(*source.Table) bool) *source.Table {
	if i := slices.IndexFunc(p.tables, predicate); i >= 0 {
		return p.tables[i]
	}
	return nil
}

// newScan returns nil if the last of nodes scans none of p.tables.
func (p *planScans) newScan(nodes []*node) *scan {
	current := nodes[len(nodes)-1]
	table := p.findTable(func(t *source.Table) bool { return t.Schema == current.Schema && t.Name == current.Relation })
	if table == nil {
		return nil
	}
	s := &scan{alias: current.Alias, table: table, leaves: []*source.Table{table}, nodes: nodes, keyColumns: map[int]string{}}
	for _, equality := range parseEqualities(current.Filter, current.IndexCond) {
		if equality[0].alias == current.Alias && equality[1].alias != current.Alias {
			equality[0].alias = ""
			s.equalities = append(s.equalities, equality)
		}
	}
	return s
}

// mergePartitions returns one scan for an Append of the partitions of one table, and otherwise nil.
// Conditions above it use the alias of the partitioned table, and each partition has that alias with a suffix.
func (p *planScans) mergePartitions(nodes []*node) (merged *scan) {
	current := nodes[len(nodes)-1]
	if current.Type != "Append" && current.Type != "Merge Append" {
		return nil
	}
	for i := range current.Children {
		child := &current.Children[i]
		partition := p.newScan([]*node{child})
		if partition == nil || len(child.Children) > 0 || child.Alias == trimAliasSuffix(child.Alias) {
			return nil
		}
		root := p.findTable(func(t *source.Table) bool { return t.OID == partition.table.RootOID })
		if merged == nil {
			merged = &scan{alias: trimAliasSuffix(child.Alias), table: root, nodes: nodes, equalities: partition.equalities, keyColumns: map[int]string{}}
		}
		if root == nil || root != merged.table || trimAliasSuffix(child.Alias) != merged.alias || slices.Contains(merged.leaves, partition.table) {
			return nil
		}
		merged.leaves = append(merged.leaves, partition.table)
		merged.equalities = slices.DeleteFunc(merged.equalities, func(equality [2]operand) bool { return !slices.Contains(partition.equalities, equality) })
	}
	return merged
}

func (p *planScans) findScan(alias string) *scan {
	if i := slices.IndexFunc(p.scans, func(s *scan) bool { return s.alias == alias }); i >= 0 && alias != "" {
		return p.scans[i]
	}
	return nil
}

// listNodesBelow returns the nodes that are above the scan and not among otherNodes, which also start at the plan's root.
func (s *scan) listNodesBelow(otherNodes []*node) []*node {
	above := s.nodes[:len(s.nodes)-1]
	for i := 0; i < len(otherNodes) && len(above) > 0 && above[0] == otherNodes[i]; i++ {
		above = above[1:]
	}
	return above
}

// isTransparent reports whether a condition on a column of the node's output may as well be applied to its input.
// That is false for a LIMIT, a window function and DISTINCT ON, where a row's output depends on other rows.
func isTransparent(n *node) bool {
	switch n.Type {
	case "Hash", "Sort", "Incremental Sort", "Materialize", "Memoize", "Result", "Hash Join", "Merge Join", "Nested Loop":
		return true
	case "Aggregate", "Group": // a plain column in the output is a group key
		// From PostgreSQL 16 on, a group key that a condition fixes is not listed, so the strategy shows that there is one.
		return n.Strategy != "Plain" && n.GroupingSets == nil
	}
	return false
}

// mergesInputs reports whether the node has rows of several inputs, which EXPLAIN names after the first.
func mergesInputs(n *node) bool {
	return slices.Contains([]string{"Append", "Merge Append", "SetOp", "Recursive Union"}, n.Type)
}

// needsMatch reports whether the rows of a join's input matter only if they satisfy the join's condition.
func needsMatch(join, input *node) bool {
	switch join.JoinType {
	case "Inner", "Semi", "Right Semi":
		return input.Relationship == "Outer" || input.Relationship == "Inner"
	case "Left", "Anti":
		return input.Relationship == "Inner"
	case "Right", "Right Anti":
		return input.Relationship == "Outer"
	}
	return false
}

// isRequired reports whether each row of the result stems from a row of the scan.
func (s *scan) isRequired() bool {
	for i, n := range s.nodes[:len(s.nodes)-1] {
		input := s.nodes[i+1]
		isOptional := n.JoinType == "Full" || n.JoinType != "Inner" && n.JoinType != "" && needsMatch(n, input) && n.JoinType != "Semi"
		passesRows := isTransparent(n) || slices.Contains([]string{"Subquery Scan", "Limit", "WindowAgg", "Unique"}, n.Type)
		if isOptional || !passesRows || input.Relationship == "SubPlan" || input.Relationship == "InitPlan" {
			return false
		}
	}
	return true
}
