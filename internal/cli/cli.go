// Package cli implements the command line, with one file for each subcommand.
//
// A subcommand is a cli.Command whose Action comes from newAction. Its ArgsUsage,
// such as "JOB", "JOB ID..." or "[JOB...]", determines the number of arguments and
// where the shell completes job names. Run adds the common flags, and converts the
// handler's error to a message and an exit code.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/jobs"
)

// The exit codes.
const (
	ExitOK = 0
	// ExitFailed is a failed run or check.
	ExitFailed = 1
	// ExitUsage is an invalid command line or jobs file.
	ExitUsage = 2
)

// release is set by the linker in a release build.
var release string

func getVersion() string {
	if info, ok := debug.ReadBuildInfo(); release == "" && ok {
		return info.Main.Version
	}
	return release
}

// Run executes a command line, given without the program's name, and returns the exit code.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	// A run's heap is mostly buffers without pointers, so frequent collections
	// are cheap. With the default GOGC the heap would grow to twice their size.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(40)
	}
	err := dispatchCommand(ctx, args, stdout, stderr)
	if err == nil {
		return ExitOK
	}
	// A validation error starts with file:line, so that editors can parse it.
	prefix, code := "preheat: ", ExitFailed
	if errors.As(err, new(jobs.ValidationErrors)) {
		prefix, code = "", ExitUsage
	} else if errors.As(err, new(usageError)) || errors.Is(err, jobs.ErrUnknown) {
		code = ExitUsage
	}
	for line := range strings.SplitSeq(prefix+err.Error(), "\n") {
		fmt.Fprintln(stderr, human.EscapeUnprintable(line))
	}
	return code
}

// usageError ends the command with ExitUsage.
type usageError struct{ error }

// newUsageError is fmt.Errorf for an invalid command line.
func newUsageError(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// newRootCommand builds a new command tree on each call, because flags store their parsed values.
func newRootCommand() *cli.Command {
	return &cli.Command{
		Name:  "preheat",
		Usage: "keep a Redis cache warm from PostgreSQL",
		Description: `Examples:
  preheat init --table products       write a first jobs.yaml
  preheat validate --connect          check jobs.yaml, the servers and the queries
  preheat run bestsellers --dry-run   show what a job would write
  preheat run bestsellers             load it now
  preheat serve                       run all jobs on time

Exit codes: 0 success, 1 a failed run or check, 2 invalid usage or an invalid jobs file.`,
		Subcommands: []*cli.Command{
			newInitCommand(), newValidateCommand(), newSetupCommand(), newPlanCommand(), newRunCommand(), newVerifyCommand(), newPruneCommand(),
			newServeCommand(), newStatusCommand(), newHistoryCommand(), newScheduleCommand(), newPauseCommand(), newResumeCommand(),
			newThrottleCommand(), newStopCommand(),
			{
				Name: "ttl", Usage: "find and flatten expiry cliffs in any keys",
				Subcommands: []*cli.Command{newTTLAuditCommand(), newTTLSpreadCommand()},
			},
			newHotkeysCommand(),
			{Name: "bloom", Usage: "query a bloom filter", Subcommands: []*cli.Command{newBloomCheckCommand()}},
			newInvalidateCommand(), newCompletionCommand(),
		},
	}
}

func dispatchCommand(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	if len(args) > 0 && args[0] == completionSubcommand {
		return printCompletions(stdout, args[1:])
	}
	line, err := parseCommandLine(newRootCommand(), args)
	switch {
	case err != nil:
		return err
	case line.isVersionRequested:
		_, err := fmt.Fprintln(stdout, "preheat", getVersion())
		return err
	case line.isHelpRequested:
		return writeHelp(stdout, line.getCommandName(), line.command)
	case line.command.Action == nil:
		return errors.Join(newUsageError("a command is required"), writeHelp(stderr, line.getCommandName(), line.command))
	}
	if err := line.validateUsage(); err != nil {
		return newUsageError("%w\nUsage: %s", err, formatSynopsis(line.getCommandName(), line.command))
	}
	// The library's help, version and exit handling use global state and ignore stdout and stderr.
	app := &cli.App{
		Name: line.getCommandName(), Flags: listFlags(line.command), Action: line.command.Action,
		Writer: stdout, ErrWriter: stderr, HideHelp: true, DisableSliceFlagSeparator: true,
		ExitErrHandler: func(*cli.Context, error) {},
		OnUsageError:   func(_ *cli.Context, err error, _ bool) error { return usageError{err} },
	}
	return app.RunContext(ctx, line.buildOrderedArgs())
}
