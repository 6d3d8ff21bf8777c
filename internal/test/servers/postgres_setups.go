package servers

import (
	"fmt"
)

// StartStandby starts a streaming standby of pg.
func (pg *Postgres) StartStandby(args ...string) (*Postgres, error) {
	return startPostgres(func(standby *Postgres) error {
		return standby.RunProgram("pg_basebackup", "-D", "data", "-d", pg.URL("postgres"), "-R", "--checkpoint=fast", "--no-sync")
	}, args)
}

// RequireTLS restarts pg so that it accepts only TLS connections with a client certificate from the CA.
func (pg *Postgres) RequireTLS(certificates *Certificates) error {
	for name, content := range map[string][]byte{
		"data/ca.pem": certificates.CA, "data/server.crt": certificates.Cert, "data/server.key": certificates.Key,
		"data/pg_hba.conf": []byte("hostssl all all 127.0.0.1/32 trust clientcert=verify-ca\n"),
	} {
		if _, err := pg.WriteFile(name, content); err != nil {
			return err
		}
	}
	pg.args = append(pg.args, "-c", "ssl=on", "-c", "ssl_ca_file=ca.pem")
	return pg.Restart()
}

// StartPgBouncer puts a pool of one server connection, in transaction mode, in front of pg.
// PREHEAT_PGBOUNCER chooses the program.
func (pg *Postgres) StartPgBouncer() (*Process, error) { return pg.StartPgBouncerPool("postgres", 1) }

// StartPgBouncerPool is StartPgBouncer with poolSize server connections of role.
func (pg *Postgres) StartPgBouncerPool(role string, poolSize int) (*Process, error) {
	program, err := FindProgram("PREHEAT_PGBOUNCER", "pgbouncer", "/usr/sbin")
	if err != nil {
		return nil, err
	}
	process, err := NewProcess(true)
	if err != nil {
		return nil, err
	}
	settings, err := process.WriteFile("pgbouncer.ini", fmt.Appendf(nil, `[databases]
* = host=127.0.0.1 port=%d user=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = %d
`, pg.Port, role, process.Port, poolSize))
	if err == nil {
		err = process.Start(process.CheckListening, program, settings)
	}
	if err != nil {
		process.Close()
		return nil, err
	}
	return process, nil
}
