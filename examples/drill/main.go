// Drill runs the shop of ../shop against the three classic cache failures and
// an outage, without protection and with it, on a real PostgreSQL and Redis that
// it starts. It exits 1 if a count misses its goal. Run it inside the repository.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
)

type reportRow struct {
	scenario               string
	unprotected, protected string
	goal                   string
	isGoalMet              bool
}

func main() {
	chartPath := flag.String("chart", "", "draw the database's load through the sale in `FILE`, as SVG")
	only := flag.String("only", "", "run only the scenarios whose names contain `TEXT`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := runDrill(ctx, *chartPath, *only)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "drill:", err)
		os.Exit(1)
	}
}

func runDrill(ctx context.Context, chartPath, only string) error {
	fmt.Fprintln(os.Stderr, "Building preheat and the shop, and starting PostgreSQL and Redis")
	f := &drillFixture{ctx: ctx}
	defer f.close()
	if f.startServers(); f.err != nil {
		return f.err
	}
	startTime := time.Now()
	var rows []reportRow
	for _, scenario := range []struct {
		name string
		run  func() []reportRow
	}{
		{"one absent ID", f.runSingleAbsentID}, {"random absent IDs", f.runRandomAbsentIDs}, {"a hot key", f.runHotKey},
		{"a sale", f.runSale}, {"expiry", f.runMassExpiry}, {"an outage", f.runOutage}, {"a whole sale", f.runWholeSale},
	} {
		if !strings.Contains(scenario.name, only) {
			continue
		}
		fmt.Fprintln(os.Stderr, "Running:", scenario.name)
		f.resetCache()
		if rows = append(rows, scenario.run()...); f.err != nil {
			return fmt.Errorf("%s: %w", scenario.name, f.err)
		}
	}
	fmt.Printf("\n%d clients, %d shop processes, a 20 ms query; %.0f s\n\n", clientCount, shopCount, time.Since(startTime).Seconds())
	reportErr := printReport(os.Stdout, rows)
	if chartPath != "" {
		if err := os.WriteFile(chartPath, drawSaleChart(f.coldSale, f.preloadedSale), 0o644); err != nil {
			return err
		}
	}
	return reportErr
}

// printReport prints the table, and fails if a goal was missed.
func printReport(w io.Writer, rows []reportRow) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "SCENARIO\tUNPROTECTED\tPROTECTED\tGOAL\t")
	missedCount := 0
	for _, row := range rows {
		status := "ok"
		if !row.isGoalMet {
			status = "MISSED"
			missedCount++
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", row.scenario, row.unprotected, row.protected, row.goal, status)
	}
	if err := table.Flush(); err != nil || missedCount == 0 {
		return err
	}
	return fmt.Errorf("%d of %d goals missed", missedCount, len(rows))
}
