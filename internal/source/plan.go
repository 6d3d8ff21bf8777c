package source

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/lib/pq"
)

type planNode struct {
	Type         string     `json:"Node Type"`
	Rows         float64    `json:"Plan Rows"`
	Filter       string     `json:"Filter"`
	RunCondition string     `json:"Run Condition"`
	Children     []planNode `json:"Plans"`

	Cost           float64  `json:"Total Cost"`
	Schema         string   `json:"Schema"`
	Table          string   `json:"Relation Name"`
	Alias          string   `json:"Alias"`
	SubplanName    string   `json:"Subplan Name"`
	Outputs        []string `json:"Output"`
	IndexCondition string   `json:"Index Cond"`
	// BitmapCondition is the index condition of a bitmap heap scan.
	BitmapCondition string `json:"Recheck Cond"`
}

// listNodes returns n and all nodes below it.
func (n planNode) listNodes() []planNode {
	nodes := []planNode{n}
	for _, child := range n.Children {
		nodes = append(nodes, child.listNodes()...)
	}
	return nodes
}

func (n planNode) quoteTable() string {
	return pq.QuoteIdentifier(n.Schema) + "." + pq.QuoteIdentifier(n.Table)
}

// Plan is what the planner says of a query.
type Plan struct {
	query Query
	root  planNode
}

// ExplainQuery plans a query without running it.
func (db *DB) ExplainQuery(ctx context.Context, query Query) (Plan, error) {
	root, err := db.readPlan(ctx, query)
	return Plan{query, root}, err
}

// GetRowCount returns the estimated row count.
func (p Plan) GetRowCount() int64 { return int64(min(p.root.Rows, 1e15)) }

// ranksRows ignores LIMIT 1, which selects a value for a row and not the rows of the result, and a
// window function whose result nothing can filter on. isFiltered is true below a filter or a join.
func (n planNode) ranksRows(isFiltered bool) bool {
	if n.Type == "Limit" && n.Rows > 1 || n.Type == "Sample Scan" || n.Type == "WindowAgg" && (isFiltered || n.RunCondition != "") {
		return true
	}
	return slices.ContainsFunc(n.Children, func(child planNode) bool {
		return child.ranksRows(isFiltered || n.Filter != "" || len(n.Children) > 1)
	})
}

// ReturnsTopRows reports whether a row can leave the query's result because of other
// rows: the plan has a LIMIT or a filter on a window function, also in a view or a subquery.
func (db *DB) ReturnsTopRows(ctx context.Context, query Query) (bool, error) {
	plan, err := db.readPlan(ctx, query)
	return plan.ranksRows(false), err
}

// ChooseCheaperQuery returns the query with the lower estimated cost.
func (db *DB) ChooseCheaperQuery(ctx context.Context, first, second Query) (Query, error) {
	firstPlan, err := db.readPlan(ctx, first)
	if err != nil {
		return first, err
	}
	secondPlan, err := db.readPlan(ctx, second)
	if err == nil && secondPlan.Cost < firstPlan.Cost {
		return second, nil
	}
	return first, err
}

// EstimateRowCount returns the planner's estimate of the query's row count.
func (db *DB) EstimateRowCount(ctx context.Context, query Query) (int64, error) {
	plan, err := db.ExplainQuery(ctx, query)
	return plan.GetRowCount(), err
}

func (db *DB) readPlan(ctx context.Context, query Query) (planNode, error) {
	query = query.Select("*", "")
	query.SQL = "EXPLAIN (VERBOSE, FORMAT JSON) " + query.SQL
	var plans [1]struct{ Plan planNode }
	text, err := ReadValue[string](ctx, db, query)
	if err == nil {
		err = json.Unmarshal([]byte(text), &plans)
	}
	return plans[0].Plan, err
}
