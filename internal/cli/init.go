package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/scaffold"
	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/jobs"
)

// postgresOnlyHeader replaces scaffold.Header for parsing: init does not connect to Redis, so REDIS_URL may be unset.
var postgresOnlyHeader = strings.Replace(scaffold.Header, "${REDIS_URL}", "redis://unused.invalid", 1)

func newInitCommand() *cli.Command {
	return &cli.Command{
		Name: "init", Usage: "write a first jobs file for a table or a view",
		Description: `It reads the database at DATABASE_URL, and writes a warm-up of the rows and a bloom filter of
their IDs to jobs.yaml, or to --config. The key is the primary key, or else a unique index on
NOT NULL columns, or a view's id column. Columns whose names look like secrets are left out.
It never overwrites a file, and writes no password:
  preheat init --table products
  preheat init --table reports.daily_sales --key shop --key day`,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "table", Required: true, Usage: "cache the rows of `TABLE`, such as products, shop.products or '\"Products\"'"},
			&cli.StringSliceFlag{Name: "key", Usage: "identify a row by `COLUMN`; repeat it for a composite key"},
		},
		Action: newAction(writeFirstConfig),
	}
}

type initReport struct {
	Path string `json:"file"`
	*scaffold.File
	NextCommands []string `json:"next"`
}

func writeFirstConfig(c *invocation) error {
	path := cmp.Or(c.String("config"), defaultConfig)
	if _, err := os.Lstat(path); err == nil {
		return newFileExistsError(path)
	}
	file, err := c.generateFile()
	if errors.Is(err, source.ErrNoRelation) || errors.Is(err, scaffold.ErrNoKey) {
		return usageError{err}
	} else if err != nil {
		return err
	}
	if _, err := jobs.Parse(path, []byte(postgresOnlyHeader+file.JobsYAML)); err != nil {
		return fmt.Errorf("generate jobs for %s: %w", file.Table, err)
	}
	if err := writeNewFile(path, scaffold.Header+file.JobsYAML); err != nil {
		return err
	}
	if os.Getenv("REDIS_URL") == "" {
		file.Notes = append(file.Notes, "REDIS_URL is not set; export it first, like REDIS_URL=redis://localhost:6379")
	}
	report := initReport{Path: path, File: file, NextCommands: listNextCommands(path)}
	return c.printResult(report, func() {
		c.printLine("wrote %s: each row of %s becomes a key %s (jobs: %s)", path, file.Table, file.Key, strings.Join(file.Jobs, ", "))
		for _, note := range file.Notes {
			c.printLine("note: %s", note)
		}
		c.printParagraph("Check the file's columns and key, then run:")
		for _, command := range report.NextCommands {
			c.printLine("  %s", command)
		}
	})
}

func (c *invocation) generateFile() (file *scaffold.File, err error) {
	tableName := strings.TrimSpace(c.String("table"))
	if tableName == "" {
		return nil, newUsageError("--table is empty; name a table or a view, like --table products")
	}
	if os.Getenv("DATABASE_URL") == "" {
		return nil, newUsageError("DATABASE_URL is not set; export it, like DATABASE_URL=postgres://localhost/shop")
	}
	config, err := jobs.Parse(defaultConfig, []byte(postgresOnlyHeader+"jobs: []"))
	if validationErrors, isInvalid := errors.AsType[jobs.ValidationErrors](err); isInvalid {
		return nil, newUsageError("DATABASE_URL is invalid: %s", validationErrors[0].Message)
	} else if err != nil {
		return nil, err
	}
	db, err := source.Connect(c.ctx, config.Databases[""])
	if err != nil {
		return nil, err
	}
	defer db.Close()
	err = source.Retry(c.ctx, c.log, func() error {
		file, err = scaffold.Generate(c.ctx, db, tableName, c.StringSlice("key"))
		return err
	})
	return file, err
}

func newFileExistsError(path string) error {
	return newUsageError("%s already exists, and init never overwrites a file; name a new one with --config FILE", path)
}

// writeNewFile relies on O_EXCL, so it also fails if path was created since the caller's check.
func writeNewFile(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if errors.Is(err, fs.ErrExist) {
		return newFileExistsError(path)
	} else if err != nil {
		return fmt.Errorf("create the jobs file: %w", err)
	}
	_, err = file.WriteString(text)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(fmt.Errorf("write the jobs file: %w", err), os.Remove(path))
	}
	return nil
}

var plainShellWord = regexp.MustCompile(`^[\w./-]+$`)

func listNextCommands(path string) []string {
	var configFlag string
	if path != cmp.Or(os.Getenv(configVariable), defaultConfig) {
		if !plainShellWord.MatchString(path) {
			path = human.QuoteForShell(path)
		}
		configFlag = " --config " + path
	}
	return []string{"preheat validate --connect" + configFlag, "preheat run --all" + configFlag, "preheat verify --all" + configFlag}
}
