package servers

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"

	"github.com/lib/pq"
)

// Postgres is a temporary PostgreSQL whose superuser, postgres, needs no password.
type Postgres struct {
	*Process
	// BinDirectory is the directory of its programs.
	BinDirectory string
	args         []string
}

// NewPostgres prepares a server that has no data directory yet.
// PREHEAT_POSTGRES_SERVER chooses the postgres program.
func NewPostgres(args ...string) (*Postgres, error) {
	program, err := FindProgram("PREHEAT_POSTGRES_SERVER", "postgres", "/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin",
		"/opt/homebrew/opt/postgresql*/bin", "/usr/local/opt/postgresql*/bin")
	if err != nil {
		return nil, err
	}
	// The other programs are in the directory of the symlink's target.
	if program, err = filepath.EvalSymlinks(program); err != nil {
		return nil, err
	}
	process, err := NewProcess(true)
	if err != nil {
		return nil, err
	}
	return &Postgres{Process: process, BinDirectory: filepath.Dir(program), args: append([]string{
		"-D", "data", "-h", "127.0.0.1", "-p", strconv.Itoa(process.Port), "-k", "", "-c", "fsync=off",
		"-c", "wal_level=logical", "-c", "max_wal_senders=40", "-c", "max_replication_slots=40",
	}, args...)}, nil
}

// StartPostgres starts an empty server with extra options such as "-c", "shared_buffers=1GB".
func StartPostgres(args ...string) (*Postgres, error) {
	return startPostgres((*Postgres).runInitdb, args)
}

var initdbArgs = []string{"-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"}

func (pg *Postgres) runInitdb() error { return pg.RunProgram("initdb", initdbArgs...) }

func startPostgres(createDataDirectory func(*Postgres) error, args []string) (*Postgres, error) {
	pg, err := NewPostgres(args...)
	if err != nil {
		return nil, err
	}
	err = createDataDirectory(pg)
	if err == nil {
		err = pg.Restart()
	}
	if err != nil {
		pg.Close()
		return nil, err
	}
	return pg, nil
}

// RunProgram runs one of PostgreSQL's programs in the server's directory, for at most WaitTimeout.
func (pg *Postgres) RunProgram(program string, args ...string) error {
	ctx, cancel := context.WithTimeout(context.Background(), WaitTimeout)
	defer cancel()
	if output, err := pg.NewCommand(ctx, filepath.Join(pg.BinDirectory, program), args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, errors.Join(err, ctx.Err()), output)
	}
	return nil
}

// Restart kills the server if it runs, and starts it on the same data and port.
func (pg *Postgres) Restart() error {
	pg.Kill()
	db, err := sql.Open("postgres", pg.URL("postgres"))
	if err != nil {
		return err
	}
	defer db.Close()
	ctx, cancel := context.WithTimeout(context.Background(), WaitTimeout)
	defer cancel()
	checkReady := func() error {
		err := db.PingContext(ctx)
		// An authorization error (SQLSTATE class 28) means that the server has started.
		if serverErr, ok := errors.AsType[*pq.Error](err); ok && serverErr.Code.Class() == "28" {
			return nil
		}
		return err
	}
	return pg.Start(checkReady, filepath.Join(pg.BinDirectory, "postgres"), pg.args...)
}

// URL returns the URL of one of the server's databases.
func (pg *Postgres) URL(database string) string {
	return "postgres://postgres@" + pg.Addr() + "/" + database + "?sslmode=disable"
}
