package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

func newSetupCommand() *cli.Command {
	return &cli.Command{
		Name: "setup", ArgsUsage: "[JOB...]", Usage: "print the SQL that a database's owner runs once for the jobs",
		Description: `It reads the database's catalog and changes nothing. The SQL is safe to run twice:
  preheat setup | psql -v ON_ERROR_STOP=1 "$OWNER_URL"

If jobs on several databases need SQL, name the jobs of one database at a time.`,
		Flags:  []cli.Flag{newAllJobsFlag()},
		Action: newAction(printSetupSQL),
	}
}

type setupReport struct {
	SQL string `json:"sql"`
}

func printSetupSQL(c *invocation) error {
	config, err := c.loadConfig(jobs.RequireAllServers)
	if err != nil {
		return err
	}
	selectedJobs, err := c.selectJobs(config)
	if err != nil {
		return err
	}
	jobsByDatabase := map[string][]*jobs.Job{}
	for _, job := range selectedJobs {
		jobsByDatabase[job.Database] = append(jobsByDatabase[job.Database], job)
	}
	var report setupReport
	var databaseNames []string
	for _, name := range slices.Sorted(maps.Keys(jobsByDatabase)) {
		sql, err := c.buildSetupSQL(config.Databases[name], jobsByDatabase[name])
		if err != nil {
			return err
		}
		if sql != "" {
			report.SQL, databaseNames = sql, append(databaseNames, cmp.Or(name, "postgres"))
		}
	}
	if len(databaseNames) > 1 {
		return newUsageError("jobs on %d databases (%s) need SQL; name the jobs of one database", len(databaseNames), strings.Join(databaseNames, ", "))
	}
	return c.printResult(report, func() { fmt.Fprint(c.stdout, cmp.Or(report.SQL, "-- These jobs need no setup.\n")) })
}

// buildSetupSQL joins the SQL of every kind and service that is a runner.SetupProvider.
func (c *invocation) buildSetupSQL(settings jobs.Postgres, databaseJobs []*jobs.Job) (string, error) {
	var providers []runner.SetupProvider
	for _, name := range slices.Sorted(maps.Keys(kinds)) {
		if provider, isProvider := kinds[name].(runner.SetupProvider); isProvider {
			providers = append(providers, provider)
		}
	}
	for _, service := range services {
		if provider, isProvider := service.(runner.SetupProvider); isProvider {
			providers = append(providers, provider)
		}
	}
	var sections []string
	for _, provider := range providers {
		sql, err := provider.BuildSetupSQL(c.ctx, settings, databaseJobs)
		if err != nil {
			return "", err
		}
		if sql != "" {
			sections = append(sections, strings.TrimRight(sql, "\n")+"\n")
		}
	}
	return strings.Join(sections, "\n"), nil
}
