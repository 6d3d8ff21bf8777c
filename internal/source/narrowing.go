package source

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/retry"
	"github.com/preheat/preheat/internal/sqltext"
)

// rangeTypes print in a way that reads back as an equal value.
var rangeTypes = []string{"INT2", "INT4", "INT8", "NUMERIC", "TEXT", "VARCHAR", "BPCHAR", "UUID", "DATE"}

// maxRepeatedCostRatio bounds the work that all ranges together repeat, as a multiple of the whole query's cost.
const maxRepeatedCostRatio = 3

// Narrowing says whether a query can be read cheaply in ranges.
type Narrowing struct {
	// First is the range of NULLs, which all others follow. It is set only if Obstacle is empty.
	First Range
	// BoundsQuery is the query to pass to ReadNextRange.
	BoundsQuery Query
	// Obstacle says why the query is read whole, and which index would help.
	Obstacle string
}

// FindNarrowing returns the first of keyColumns by which plan's query of rowCount rows can be read
// in ranges of rowsPerRange. columns are all of the query's.
func (db *DB) FindNarrowing(ctx context.Context, plan Plan, columns, keyColumns Columns, rowCount int64, rowsPerRange int) (Narrowing, error) {
	if plan.root.Type == "Limit" || plan.root.ranksRows(false) && !plan.hasNode("Limit") {
		return Narrowing{Obstacle: "the query ranks its rows, so each range would run all of it"}, nil
	}
	rangeCount := max(float64(rowCount)/float64(rowsPerRange), 2)
	firstObstacle := ""
	for _, column := range keyColumns {
		obstacle, err := db.findObstacle(ctx, plan, column, rangeCount, rowsPerRange)
		if err != nil {
			return Narrowing{}, err
		}
		if obstacle == "" {
			boundsQuery, err := db.chooseBoundsQuery(ctx, plan, column, slices.Index(columns, column))
			return Narrowing{First: Range{Column: column, IsNull: true}, BoundsQuery: boundsQuery}, err
		}
		if obstacle == obstacleUnordered {
			obstacle = plan.describeMissingIndex(column, slices.Index(columns, column))
		}
		firstObstacle = cmp.Or(firstObstacle, obstacle)
	}
	return Narrowing{Obstacle: cmp.Or(firstObstacle, "the key has no column")}, nil
}

// chooseBoundsQuery returns a query of column's own table, if a join has about as many rows as that. Any bounds
// are correct, and those of one table cost a fraction of the join's. Otherwise it returns plan's query.
func (db *DB) chooseBoundsQuery(ctx context.Context, plan Plan, column Column, columnIndex int) (Query, error) {
	scan, quotedName, isFound := plan.findTableColumn(columnIndex)
	if !isFound || len(plan.root.listScans()) == 1 || !columnNamePattern.MatchString(quotedName) {
		return plan.query, nil
	}
	query := Query{
		SQL:               fmt.Sprintf("SELECT %s AS %s FROM %s", quotedName, pq.QuoteIdentifier(column.Name), scan.quoteTable()),
		allowsRowSecurity: plan.query.allowsRowSecurity,
	}
	// The role may have privileges on a view and not on its table.
	table, err := db.readPlan(ctx, query)
	if retry.IsTransient(err) {
		return Query{}, err
	}
	if err == nil && table.Rows <= 2*plan.root.Rows && plan.root.Rows <= 2*table.Rows {
		query.dependsOnPlan = true
		return query, nil
	}
	return plan.query, nil
}

var columnNamePattern = regexp.MustCompile(`^(\w+|"[^"]+")$`)

// findTableColumn returns the scan and the name, as the plan prints it, of the table's column behind the query's column at columnIndex.
func (p Plan) findTableColumn(columnIndex int) (scan planNode, quotedName string, isFound bool) {
	if columnIndex >= len(p.root.Outputs) {
		return scan, "", false
	}
	for _, scan := range p.root.listScans() {
		if quotedName, isFound := strings.CutPrefix(p.root.Outputs[columnIndex], scan.Alias+"."); isFound {
			return scan, quotedName, true
		}
	}
	return scan, "", false
}

const obstacleUnordered = "no index gives the column's order"

func (db *DB) findObstacle(ctx context.Context, plan Plan, column Column, rangeCount float64, rowsPerRange int) (string, error) {
	if !slices.Contains(rangeTypes, column.Type) {
		return fmt.Sprintf("column %q is not an integer, numeric, text, uuid or date", column.Name), nil
	}
	if sqltext.HasOtherOrder(plan.query.SQL, column.Name) {
		return fmt.Sprintf("ranges of %q would not keep the query's ORDER BY", column.Name), nil
	}
	// Finding each range's bound must not run the whole query.
	lowest, err := db.readPlan(ctx, plan.query.selectInOrder(column, 0))
	if err != nil || lowest.Cost*max(rangeCount, 10) > plan.root.Cost {
		return obstacleUnordered, err
	}
	first, err := db.ReadNextRange(ctx, plan.query, Range{Column: column}, rowsPerRange)
	if err != nil || first.IsLast() {
		return "", err
	}
	narrowed, err := db.readPlan(ctx, plan.query.Narrow(first))
	if err != nil {
		return "", err
	}
	upperBound := first.Upper.V
	if !slices.ContainsFunc(narrowed.listScans(), func(scan planNode) bool { return hasBound(scan.getIndexCondition()+scan.Filter, upperBound) }) {
		return fmt.Sprintf("each range of %q would run all of the query, since a window function, LIMIT or subquery needs the rows of other ranges", column.Name), nil
	}
	repeatedSubplans := narrowed.listRepeatedSubplans(upperBound)
	repeatedCost := 0.0
	for _, subplan := range repeatedSubplans {
		repeatedCost += subplan.Cost
	}
	if repeatedCost*rangeCount <= maxRepeatedCostRatio*plan.root.Cost {
		return "", nil
	}
	tableName := "a subquery"
	if scans := slices.MaxFunc(repeatedSubplans, compareCosts).listScans(); len(scans) > 0 {
		tableName = slices.MaxFunc(scans, compareCosts).Table
	}
	return fmt.Sprintf("each range of %q would scan all of %s; an index on the columns that it is joined or filtered by may help", column.Name, tableName), nil
}

func compareCosts(a, b planNode) int { return cmp.Compare(a.Cost, b.Cost) }

// hasBound reports whether a plan's condition selects the range that ends at upperBound.
func hasBound(condition, upperBound string) bool {
	return strings.Contains(condition, " <= ") && strings.Contains(condition, strings.ReplaceAll(upperBound, "'", "''"))
}

func (n planNode) getIndexCondition() string { return n.IndexCondition + n.BitmapCondition }

// listScans returns the nodes that read a table.
func (n planNode) listScans() []planNode {
	return slices.DeleteFunc(n.listNodes(), func(node planNode) bool { return node.Table == "" })
}

// listRepeatedSubplans returns the largest subplans in which no index limits a scan to the range that ends at
// upperBound. The cost of a nested loop's inner scan is that of one look-up, so it adds little.
func (n planNode) listRepeatedSubplans(upperBound string) (subplans []planNode) {
	if !slices.ContainsFunc(n.listNodes(), func(node planNode) bool { return hasBound(node.getIndexCondition(), upperBound) }) {
		return []planNode{n}
	}
	for _, child := range n.Children {
		subplans = append(subplans, child.listRepeatedSubplans(upperBound)...)
	}
	return subplans
}

func (p Plan) hasNode(nodeType string) bool {
	return slices.ContainsFunc(p.root.listNodes(), func(node planNode) bool { return node.Type == nodeType })
}

// describeMissingIndex names the table's column behind the query's column at columnIndex, if it is one. An index on
// that column may exist and be of no use, so it also names the other causes that the plan allows.
func (p Plan) describeMissingIndex(column Column, columnIndex int) string {
	description := fmt.Sprintf("no index leads to the rows of a range of %q", column.Name)
	scan, name, isFound := p.findTableColumn(columnIndex)
	if !isFound || p.root.ranksRows(false) {
		return description
	}
	description += fmt.Sprintf("; one on %s (%s) may help", scan.Table, name)
	if len(p.root.listScans()) > 1 {
		description += ", with indexes on the columns that the tables are joined by"
	}
	if p.hasNode("WindowAgg") {
		description += ", unless a window function needs the rows of other ranges"
	}
	return description
}
