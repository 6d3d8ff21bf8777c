package servers

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// StartPostgresFromTemplate is StartPostgres with a copy of a data directory that is cached in PREHEAT_INITDB_CACHE,
// if that is set. Copying takes a fifth of initdb's CPU time, but all copies have the same system identifier.
func StartPostgresFromTemplate(args ...string) (*Postgres, error) {
	cacheDirectory := os.Getenv("PREHEAT_INITDB_CACHE")
	if cacheDirectory == "" {
		return StartPostgres(args...)
	}
	return startPostgres(func(pg *Postgres) error { return pg.initializeFromCache(cacheDirectory) }, args)
}

// initializeFromCache copies the template of pg's program. If there is none, it runs initdb and saves the result.
func (pg *Postgres) initializeFromCache(cacheDirectory string) error {
	program, err := os.Stat(filepath.Join(pg.BinDirectory, "postgres"))
	if err != nil {
		return err
	}
	digest := sha256.Sum256(fmt.Append(nil, pg.BinDirectory, program.ModTime().UnixNano(), initdbArgs))
	templateDirectory, dataDirectory := filepath.Join(cacheDirectory, fmt.Sprintf("%x", digest[:8])), filepath.Join(pg.Dir, "data")
	if _, err := os.Stat(templateDirectory); err == nil {
		return pg.copyTemplate(templateDirectory, dataDirectory)
	}
	if err := pg.runInitdb(); err != nil {
		return err
	}
	// The rename publishes a complete template. It fails if another process has published one first.
	stagingDirectory := fmt.Sprintf("%s.%d", templateDirectory, pg.Port)
	defer os.RemoveAll(stagingDirectory)
	if err := os.CopyFS(stagingDirectory, os.DirFS(dataDirectory)); err != nil {
		return err
	}
	_ = os.Rename(stagingDirectory, templateDirectory)
	return nil
}

func (pg *Postgres) copyTemplate(templateDirectory, dataDirectory string) error {
	// PostgreSQL refuses a data directory that other users can read.
	if err := os.Mkdir(dataDirectory, 0o700); err != nil {
		return err
	}
	if err := os.CopyFS(dataDirectory, os.DirFS(templateDirectory)); err != nil || pg.owner == nil {
		return err
	}
	return filepath.WalkDir(dataDirectory, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Chown(path, int(pg.owner.Uid), int(pg.owner.Gid))
	})
}
