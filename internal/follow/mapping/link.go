package mapping

import (
	"slices"

	"github.com/preheat/preheat/internal/source"
)

// link says that a row of target matters to a key only if its targetColumns equal the originColumns of a row of origin that does.
type link struct {
	origin, target               *scan
	originColumns, targetColumns []string
}

type linkSet []*link

func (links *linkSet) addLink(origin *scan, originColumn string, target *scan, targetColumn string) {
	i := slices.IndexFunc(*links, func(l *link) bool { return l.origin == origin && l.target == target })
	if i < 0 {
		i, *links = len(*links), append(*links, &link{origin: origin, target: target})
	}
	l := (*links)[i]
	l.originColumns, l.targetColumns = append(l.originColumns, originColumn), append(l.targetColumns, targetColumn)
}

// addEquality adds the link for a condition, at the last of conditionNodes, that restricts target.
func (links *linkSet) addEquality(p *planScans, target *scan, equality [2]operand, conditionNodes []*node) {
	origin := p.findScan(equality[1].alias)
	if origin == nil || origin == target || slices.ContainsFunc(origin.listNodesBelow(conditionNodes), mergesInputs) {
		return
	}
	targetColumn, originColumn := target.table.FindColumn(equality[0].column), origin.table.FindColumn(equality[1].column)
	if targetColumn != nil && isComparable(originColumn, equality[1].cast, targetColumn.TypeName) && isComparable(targetColumn, equality[0].cast, originColumn.TypeName) {
		links.addLink(origin, originColumn.Name, target, targetColumn.Name)
	}
}

// connectScans sets keyColumns and link on the scans that the plan's conditions tie to one key.
func (p *planScans) connectScans(keyColumns []source.KeyColumn) {
	links := p.findLinks(keyColumns)
	for hasChanged := true; hasChanged; {
		hasChanged = false
		for _, l := range links {
			for keyIndex, column := range l.origin.keyColumns {
				if i := slices.Index(l.originColumns, column); i >= 0 && l.target.keyColumns[keyIndex] == "" {
					l.target.keyColumns[keyIndex], hasChanged = l.targetColumns[i], true
				}
			}
		}
	}
	connected := slices.DeleteFunc(slices.Clone(p.scans), func(s *scan) bool { return len(keyColumns) == 0 || len(s.keyColumns) < len(keyColumns) })
	// A scan with only some key columns finds the others in a scan that has a row for every key.
	for _, origin := range connected {
		for _, target := range p.scans {
			for keyIndex := range keyColumns {
				if column := target.keyColumns[keyIndex]; column != "" && origin.isRequired() {
					links.addEquality(p, target, [2]operand{{column: column}, {alias: origin.alias, column: origin.keyColumns[keyIndex]}}, origin.nodes)
				}
			}
		}
	}
	// A breadth-first search finds the shortest lookups.
	for i := 0; i < len(connected); i++ {
		for _, l := range links {
			if l.origin == connected[i] && l.origin.table.IsReadable && !slices.Contains(connected, l.target) {
				l.target.link, connected = l, append(connected, l.target)
			}
		}
	}
}

func (p *planScans) findLinks(keyColumns []source.KeyColumn) (links linkSet) {
	for _, s := range p.scans {
		for _, equality := range s.equalities {
			other, column := equality[1], s.table.FindColumn(equality[0].column)
			if !other.isKey() {
				links.addEquality(p, s, equality, s.nodes)
			} else if other.keyIndex < len(keyColumns) && isKeyColumn(column, equality[0].cast, keyColumns[other.keyIndex]) {
				s.keyColumns[other.keyIndex] = column.Name
			}
		}
	}
	for _, nodes := range p.joins {
		join := nodes[len(nodes)-1]
		for _, equality := range parseEqualities(join.HashCond, join.MergeCond, join.JoinFilter) {
			target := p.findScan(equality[0].alias)
			if target != nil && isRestrictedBy(target, nodes) {
				links.addEquality(p, target, equality, nodes)
			}
		}
	}
	return links
}

// hasKeyOfSeveralScales reports whether a numeric key column is in several scans, not all with one declared scale.
// Then a changed row does not give the text of its key.
func (p *planScans) hasKeyOfSeveralScales(keyColumns []source.KeyColumn) bool {
	for keyIndex, keyColumn := range keyColumns {
		var scales []int
		for _, s := range p.scans {
			if name := s.keyColumns[keyIndex]; name != "" && keyColumn.TypeName == "numeric" {
				scales = append(scales, s.table.FindColumn(name).Scale)
			}
		}
		if len(scales) > 1 && (slices.Min(scales) < 0 || slices.Min(scales) != slices.Max(scales)) {
			return true
		}
	}
	return false
}

// isKeyColumn also accepts a key that is an integer or a uuid cast to text.
func isKeyColumn(column *source.TableColumn, cast string, key source.KeyColumn) bool {
	if column != nil && cast == "text" && key.TypeName == "text" && (column.TypeName == "uuid" || getTypeFamily(column.TypeName) == "integer") {
		return true
	}
	return isComparable(column, cast, key.TypeName)
}

// isRestrictedBy reports whether the rows of target matter only if they satisfy the condition of the join at the end of joinNodes.
func isRestrictedBy(target *scan, joinNodes []*node) bool {
	depth := len(joinNodes)
	return len(target.nodes) > depth && target.nodes[depth-1] == joinNodes[depth-1] && needsMatch(joinNodes[depth-1], target.nodes[depth]) &&
		!slices.ContainsFunc(target.listNodesBelow(joinNodes), func(n *node) bool { return !isTransparent(n) })
}
