package source_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/source"
	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
	"github.com/preheat/preheat/jobs"
)

func tryConnect(ctx context.Context, settings jobs.Postgres) error {
	db, err := source.Connect(ctx, settings)
	if err == nil {
		db.Close()
	}
	return err
}

func TestPreferStandbyConnectTerminates(t *testing.T) {
	t.Parallel()
	pg := testenv.CreateDatabase(t)
	url := pg.URL + "&target_session_attrs=prefer-standby"
	require.NoError(t, tryConnect(t.Context(), jobs.Postgres{URL: url}))
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "&user=nobody"}), `role "nobody" does not exist`)

	down := testenv.StartProxy(t, pg.Server.Addr())
	down.RefuseConnections()
	ctx, cancel := context.WithCancel(t.Context())
	defer time.AfterFunc(200*time.Millisecond, cancel).Stop()
	require.ErrorIs(t, tryConnect(ctx, jobs.Postgres{URL: strings.Replace(url, pg.Server.Addr(), down.Addr(), 1)}), context.Canceled)
}

func TestUnresponsiveHostOfSeveralIsDetectedAndNamed(t *testing.T) {
	t.Parallel()
	pg := testenv.CreateDatabase(t)
	down, inUse := testenv.StartProxy(t, pg.Server.Addr()), testenv.StartProxy(t, pg.Server.Addr())
	down.RefuseConnections()
	db := connect(t, fmt.Sprintf("postgres://postgres@%s,%s,%s/%s?connect_timeout=2", down.Addr(), inUse.Addr(), pg.Server.Addr(), pg.Name))
	inUse.Freeze()
	require.ErrorContains(t, readQuery(t.Context(), db, "SELECT 1"), inUse.Addr()+" does not answer")
	require.NoError(t, readQuery(t.Context(), db, "SELECT 1"))
}

func TestSchemaParameterWorksThroughPgBouncer(t *testing.T) {
	t.Parallel()
	pg := testenv.CreateDatabase(t, `CREATE SCHEMA "Shop"; CREATE TABLE "Shop".t AS SELECT 7 AS id`)
	bouncer, err := pg.Server.StartPgBouncer()
	testenv.RequireStarted(t, err)
	t.Cleanup(bouncer.Close)
	for _, parameters := range []string{"&pgbouncer=true&schema=Shop", "&currentSchema=public,%22Shop%22", "&search_path=%22Shop%22"} {
		db := connect(t, strings.Replace(pg.URL, pg.Server.Addr(), bouncer.Addr(), 1)+parameters)
		require.NoError(t, readQuery(t.Context(), db, "SELECT id FROM t"), parameters)
		require.NoError(t, db.RequirePrimary(t.Context()))
		require.NoError(t, readQuery(t.Context(), db, "SELECT id FROM t"), parameters)
	}
}

func TestSecretFilesAndTLSSettings(t *testing.T) {
	t.Parallel()
	pg, err := servers.StartPostgres()
	testenv.RequireStarted(t, err)
	t.Cleanup(pg.Close)
	directory := t.TempDir()
	writeFile := func(name string, content []byte) string {
		path := filepath.Join(directory, name)
		require.NoError(t, os.WriteFile(path, content, 0o600))
		return path
	}
	url := "postgres://postgres@" + pg.Addr() + "/postgres?"
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "ssl=true"}), `does not offer TLS, which ssl="true" requires`)

	admin := sqlx.MustOpen("postgres", pg.URL("postgres"))
	defer admin.Close()
	admin.MustExec("CREATE ROLE first LOGIN PASSWORD 'one'; CREATE ROLE second LOGIN PASSWORD 'two'")
	_, err = pg.WriteFile("data/pg_hba.conf", []byte("host all all 127.0.0.1/32 scram-sha-256\n"))
	require.NoError(t, err)
	require.NoError(t, pg.Restart())
	rotated, err := source.Connect(t.Context(), jobs.Postgres{
		URLFile: writeFile("url", []byte(url+"user=first\n")), PasswordFile: writeFile("password", []byte("one\n")),
	})
	require.NoError(t, err)
	defer rotated.Close()
	writeFile("url", []byte(url+"user=second\n"))
	writeFile("password", []byte("two\n"))
	require.Error(t, readQuery(t.Context(), rotated, "SELECT pg_terminate_backend(pg_backend_pid())"))
	user, err := source.ReadValue[string](t.Context(), rotated, source.Query{SQL: "SELECT current_user::text"})
	require.NoError(t, err)
	assert.Equal(t, "second", user)

	certificates, err := servers.NewCertificates()
	require.NoError(t, err)
	require.NoError(t, pg.RequireTLS(certificates))
	client := jobs.TLS{CertFile: writeFile("cert", certificates.Cert), KeyFile: writeFile("key", certificates.Key)}
	neonURL := url + "sslmode=require&channel_binding=require"
	require.NoError(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "sslnegotiation=direct", TLS: client}))
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: neonURL, TLS: client}), `verify its certificate for channel_binding="require"`)
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "sslmode=require&sslrootcert=missing", TLS: client}), "sslrootcert")
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "ssl=true", TLS: client}), `verify its certificate for ssl="true"`)
	otherCertificates, err := servers.NewCertificates()
	require.NoError(t, err)
	otherCAURL := url + "sslmode=prefer&sslrootcert=" + writeFile("other", otherCertificates.CA)
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: otherCAURL}), "verify its certificate")
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "sslcert=" + client.CertFile}), "set sslkey")
	client.CAFile = writeFile("ca", certificates.CA)
	require.NoError(t, tryConnect(t.Context(), jobs.Postgres{URL: neonURL, TLS: client}))
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "sslcertmode=disable", TLS: client}), "client certificate")

	// The certificate is only for 127.0.0.1.
	_, port, _ := net.SplitHostPort(pg.Addr())
	aliasURL := "user=postgres host=alias.invalid hostaddr=127.0.0.1 port=" + port
	require.ErrorContains(t, tryConnect(t.Context(), jobs.Postgres{URL: aliasURL, TLS: client}), "tls.server_name")
	client.ServerName = "127.0.0.1"
	require.NoError(t, tryConnect(t.Context(), jobs.Postgres{URL: aliasURL, TLS: client}))

	if _, err := exec.LookPath("openssl"); err != nil {
		t.Skip("the test of sslpassword needs openssl")
	}
	for _, command := range []string{"pkcs8 -topk8", "ec -aes128"} {
		key, err := exec.CommandContext(t.Context(), "openssl", append(strings.Fields(command), "-passout", "pass:secret", "-in", filepath.Join(directory, "key"))...).Output()
		require.NoError(t, err)
		client.KeyFile = writeFile("encrypted", key)
		require.NoError(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "sslpassword=secret", TLS: client}), command)
		require.Error(t, tryConnect(t.Context(), jobs.Postgres{URL: url + "sslpassword=wrong", TLS: client}), command)
	}
}

func TestCheckPrivileges(t *testing.T) {
	t.Parallel()
	pg := testenv.CreateDatabase(t, `CREATE TABLE t AS SELECT 1 AS id, 2 AS secret; GRANT SELECT (id) ON t TO PUBLIC;
		CREATE FUNCTION get_secret() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT secret FROM t); END';
		CREATE FUNCTION forbidden() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
		REVOKE EXECUTE ON FUNCTION forbidden, pg_current_wal_insert_lsn FROM PUBLIC; CREATE ROLE limited LOGIN`)
	settings := jobs.Postgres{URL: pg.URL + "&user=limited"}
	require.NoError(t, source.CheckPrivileges(t.Context(), settings, &jobs.Job{Query: "SELECT id FROM t"}))
	for _, query := range []string{"SELECT * FROM t", "SELECT get_secret()", "SELECT forbidden()"} {
		require.ErrorIs(t, source.CheckPrivileges(t.Context(), settings, &jobs.Job{Query: query}), source.ErrPermissionDenied, query)
	}
	settings.PrimaryURL = settings.URL
	err := source.CheckPrivileges(t.Context(), settings, &jobs.Job{Query: "SELECT id FROM t"})
	require.ErrorIs(t, err, source.ErrPermissionDenied)
	require.ErrorContains(t, err, "pg_current_wal_insert_lsn")
}
