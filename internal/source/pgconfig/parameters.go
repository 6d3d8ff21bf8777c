package pgconfig

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	"github.com/lib/pq"

	"github.com/preheat/preheat/internal/conntext"
)

// parameter says what one name in a connection string does.
type parameter struct {
	// variable is the environment variable that gives its default.
	variable string
	// aliases are the names that other drivers use, in lower case and separated by spaces.
	aliases string
	// isSecret keeps the value out of messages.
	isSecret bool
	// isOpaque allows any text in the value, which no error of the server or the driver quotes.
	isOpaque bool
	apply    applyFunc
}

// parameters holds libpq's parameters and those of other drivers, by their name in lower case.
// One that asks for a protection either works or is refused. Server settings are in server_settings.go.
var parameters = map[string]parameter{
	// The server and the login.
	"host":        {variable: "PGHOST", apply: setHosts},
	"hostaddr":    {variable: "PGHOSTADDR", apply: setHostAddresses},
	"port":        {variable: "PGPORT", apply: setPorts},
	"dbname":      {variable: "PGDATABASE", aliases: "database", apply: setText(func(c *Config) *string { return &c.driver.Database })},
	"user":        {variable: "PGUSER", apply: setText(func(c *Config) *string { return &c.driver.User })},
	"password":    {variable: "PGPASSWORD", isSecret: true, isOpaque: true, apply: setText(func(c *Config) *string { return &c.driver.Password })},
	"passfile":    {variable: "PGPASSFILE", apply: setText(func(c *Config) *string { return &c.driver.Passfile })},
	"service":     {variable: "PGSERVICE", apply: acceptSetting}, // mergeSettings reads these two
	"servicefile": {variable: "PGSERVICEFILE", apply: acceptSetting},
	"target_session_attrs": {variable: "PGTARGETSESSIONATTRS", aliases: "targetservertype", apply: applyChoice(choices{
		"any": setRole("any"), "read-write": setRole("read-write"), "read-only": setRole("read-only"),
		"primary master": setRole("primary"), "standby secondary slave": setRole("standby"),
		"prefer-standby preferSecondary preferSlave": setRole("prefer-standby"), "preferPrimary": ignore,
	})},
	"load_balance_hosts": {variable: "PGLOADBALANCEHOSTS", aliases: "loadbalancehosts", apply: applyChoice(choices{
		"disable false": acceptSetting, "random true": newConfigSetter(func(c *Config) { c.ShufflesHosts = true }),
	})},

	// The session.
	"options":                   {variable: "PGOPTIONS", apply: setText(func(c *Config) *string { return &c.driver.Options })},
	"application_name":          {variable: "PGAPPNAME", aliases: "applicationname", apply: setText(func(c *Config) *string { return &c.driver.ApplicationName })},
	"fallback_application_name": {apply: setText(func(c *Config) *string { return &c.fallbackApplicationName })},
	"search_path":               {aliases: "currentschema", apply: setText(func(c *Config) *string { return &c.SearchPath })},
	"schema":                    {apply: setSchema},
	"timezone":                  {variable: "PGTZ", aliases: "tz", apply: sendToServer("timezone")},
	"datestyle":                 {variable: "PGDATESTYLE", apply: sendToServer("datestyle")},
	"geqo":                      {variable: "PGGEQO", apply: sendToServer("geqo")},
	"client_encoding": {variable: "PGCLIENTENCODING", aliases: "encoding charset", apply: applyChoice(choices{
		"UTF8 UTF-8 UTF_8 unicode auto": acceptSetting, otherValues: refuseSetting("preheat stores text as UTF8, so remove it"),
	})},
	"statement_timeout": {apply: ignoreBecause("the job's timeout replaces it")},
	"row_security":      {apply: ignoreBecause("the job's row_security replaces it")},
	"replication":       {apply: applyChoice(choices{falseValues: acceptSetting, otherValues: refuseSetting("preheat runs ordinary queries, so remove it")})},

	// The socket and the protocol.
	"connect_timeout": {variable: "PGCONNECT_TIMEOUT", aliases: "connecttimeout logintimeout", apply: setNumber(func(c *Config, seconds int) {
		c.driver.ConnectTimeout = time.Duration(seconds) * time.Second
	})},
	"keepalives": {aliases: "tcpkeepalive", apply: applyChoice(choices{
		trueValues: acceptSetting, falseValues: newConfigSetter(func(c *Config) { c.KeepAlive.Enable = false }),
	})},
	"keepalives_idle":     {apply: setNumber(func(c *Config, seconds int) { c.KeepAlive.Idle = time.Duration(seconds) * time.Second })},
	"keepalives_interval": {apply: setNumber(func(c *Config, seconds int) { c.KeepAlive.Interval = time.Duration(seconds) * time.Second })},
	"keepalives_count":    {apply: setNumber(func(c *Config, count int) { c.KeepAlive.Count = count })},
	"tcp_user_timeout":    {apply: ignoreBecause("preheat detects an unresponsive server itself")},
	"min_protocol_version": {variable: "PGMINPROTOCOLVERSION", apply: applyChoice(choices{
		"3.0": acceptSetting, "3.2 latest": newConfigSetter(func(c *Config) { c.driver.MinProtocolVersion, c.driver.MaxProtocolVersion = "3.2", "3.2" }),
	})},
	"max_protocol_version": {variable: "PGMAXPROTOCOLVERSION", apply: applyChoice(choices{
		"3.0": acceptSetting, "3.2 latest": newConfigSetter(func(c *Config) { c.driver.MaxProtocolVersion = "3.2" }),
	})},

	// TLS.
	"sslmode": {variable: "PGSSLMODE", apply: applyChoice(choices{
		"disable allow prefer require verify-ca verify-full": setSSLMode,
		"no-verify": refuseSetting("write sslmode=require, which encrypts without verifying, or set tls.ca_file"),
	})},
	"ssl": {apply: applyChoice(choices{
		trueValues: enableVerifiedTLS, "require": requireTLS(pq.SSLModeRequire), falseValues: ignoreBecause("sslmode=disable turns TLS off"),
	})},
	"requiressl": {variable: "PGREQUIRESSL", apply: applyChoice(choices{trueValues: requireTLS(pq.SSLModeRequire), falseValues: acceptSetting})},
	"sslaccept":  {apply: applyChoice(choices{"strict": requireTLS(pq.SSLModeVerifyFull), "accept_invalid_certs": allowInvalidCertificate})},
	// lib/pq has no channel binding. A verified certificate guards against the same attack, a man in the middle.
	"channel_binding": {variable: "PGCHANNELBINDING", aliases: "channelbinding", apply: applyChoice(choices{
		"require": requireTLS(pq.SSLModeVerifyFull), "prefer": ignore, "disable": acceptSetting,
	})},
	"sslnegotiation": {variable: "PGSSLNEGOTIATION", apply: applyChoice(choices{"postgres": acceptSetting, "direct": setDirectTLS})},
	"sslrootcert":    {variable: "PGSSLROOTCERT", apply: setText(func(c *Config) *string { return &c.driver.SSLRootCert })},
	"sslcert":        {variable: "PGSSLCERT", apply: setText(func(c *Config) *string { return &c.driver.SSLCert })},
	"sslkey":         {variable: "PGSSLKEY", isSecret: true, apply: setText(func(c *Config) *string { return &c.driver.SSLKey })},
	"sslpassword":    {isSecret: true, isOpaque: true, apply: setText(func(c *Config) *string { return &c.keyPassword })},
	"sslinline":      {apply: applyChoice(choices{trueValues: newConfigSetter(func(c *Config) { c.driver.SSLInline = true }), falseValues: acceptSetting})},
	"sslsni":         {variable: "PGSSLSNI", apply: applyChoice(choices{trueValues: acceptSetting, falseValues: newConfigSetter(func(c *Config) { c.driver.SSLSNI = false })})},
	"sslcertmode": {variable: "PGSSLCERTMODE", apply: applyChoice(choices{
		"allow": acceptSetting, "disable": newConfigSetter(func(c *Config) { c.withholdsClientCertificate = true }),
		"require": refuseSetting("the driver cannot tell whether the server asked for the certificate, so remove it"),
	})},
	"ssl_min_protocol_version": {variable: "PGSSLMINPROTOCOLVERSION", apply: setTLSVersion(func(c *Config) *pq.SSLProtocolVersion { return &c.driver.SSLMinProtocolVersion })},
	"ssl_max_protocol_version": {variable: "PGSSLMAXPROTOCOLVERSION", apply: setTLSVersion(func(c *Config) *pq.SSLProtocolVersion { return &c.driver.SSLMaxProtocolVersion })},
	"sslfactory": {apply: applyChoice(choices{
		"org.postgresql.ssl.NonValidatingFactory":  allowInvalidCertificate,
		"org.postgresql.ssl.LibPQFactory":          ignoreBecause("sslmode decides what is verified"),
		"org.postgresql.ssl.DefaultJavaSSLFactory": requireTLS(pq.SSLModeVerifyFull),
		otherValues: refuseSetting(useTLSSettings),
	})},
	"sslcompression": {variable: "PGSSLCOMPRESSION", apply: ignore},
	"sslkeylogfile":  {apply: ignore},

	// Protections that lib/pq cannot give.
	"sslcrl":              {variable: "PGSSLCRL", apply: refuseSetting("the driver checks no revocation lists, so remove it or connect through a proxy that does")},
	"sslcrldir":           {variable: "PGSSLCRLDIR", apply: refuseSetting("the driver checks no revocation lists, so remove it or connect through a proxy that does")},
	"requirepeer":         {variable: "PGREQUIREPEER", apply: refuseSetting("the driver does not check the socket's owner, so remove it and restrict the socket's directory")},
	"require_auth":        {variable: "PGREQUIREAUTH", aliases: "requireauth", apply: refuseSetting("the driver accepts any login method, so replace it with sslmode=verify-full")},
	"sslidentity":         {aliases: "sslhostnameverifier sslpasswordcallback sslfactoryarg socketfactory", isSecret: true, apply: refuseSetting(useTLSSettings)},
	"gssencmode":          {variable: "PGGSSENCMODE", apply: applyChoice(choices{"disable": acceptSetting, "prefer allow": ignore, "require": refuseSetting("the driver has no GSSAPI, so use sslmode=verify-full")})},
	"scram_client_key":    {aliases: "scram_server_key", isSecret: true, apply: refuseSetting("log in with a password")},
	"oauth_issuer":        {aliases: "oauth_client_id oauth_scope oauth_ca_file authenticationpluginclassname", apply: refuseSetting(usePasswordFile)},
	"oauth_client_secret": {isSecret: true, apply: refuseSetting(usePasswordFile)},
	// These only tune a GSSAPI login, which fails anyway.
	"krbsrvname":    {variable: "PGKRBSRVNAME", aliases: "krbspn kerberosservername", apply: ignore},
	"gsslib":        {variable: "PGGSSLIB", apply: ignore},
	"gssdelegation": {variable: "PGGSSDELEGATION", apply: ignore},
}

// tuningParameters belong to the pools and statement caches of other drivers, and have no effect.
var tuningParameters = strings.Fields(strings.Join([]string{
	// pgx
	`pool_max_conns pool_min_conns pool_min_idle_conns pool_max_conn_lifetime pool_max_conn_lifetime_jitter pool_max_conn_idle_time
	pool_health_check_period pool_ping_timeout statement_cache_capacity statement_cache_mode description_cache_capacity
	default_query_exec_mode prefer_simple_protocol min_read_buffer_size`,
	// lib/pq
	`binary_parameters disable_prepared_binary_result`,
	// JDBC
	`preparethreshold preparedstatementcachequeries preparedstatementcachesizemib preferquerymode defaultrowfetchsize adaptivefetch
	adaptivefetchminimum adaptivefetchmaximum rewritebatchedinserts sockettimeout cancelsignaltimeout sslresponsetimeout gssresponsetimeout
	tcpnodelay sendbuffersize receivebuffersize maxsendbuffersize maxresultbuffer binarytransfer binarytransferenable binarytransferdisable
	autosave cleanupsavepoints stringtype unknownlength readonly readonlymode assumeminserverversion hostrecheckseconds protocolversion
	loggerlevel loggerfile loglevel logunclosedconnections logservererrordetail databasemetadatacachefields databasemetadatacachefieldsmib
	disablecolumnsanitiser escapesyntaxcallmode allowencodingchanges groupstartupparameters quotereturningidentifiers
	hideunprivilegedobjects jaaslogin jaasapplicationname usespnego sspiserviceclass`,
	// Prisma, node-postgres, Rails, Ecto, asyncpg and Doctrine
	`pgbouncer connection_limit pool_timeout socket_timeout statement_cache_size max_connection_lifetime max_idle_connection_lifetime
	query_timeout uselibpqcompat pool pool_size prepared_statements checkout_timeout idle_timeout reaping_frequency advisory_locks
	prepared_statement_cache_size command_timeout serverversion`,
	// Labels in the URLs of Supabase and Vercel
	`supa workaround`,
}, " "))

const (
	useTLSSettings  = "use sslmode, and PEM files under tls.ca_file, tls.cert_file and tls.key_file"
	usePasswordFile = "log in with a password, or with a token in password_file"
)

// customSettingPattern matches the settings of extensions and applications, such as app.tenant_id.
var customSettingPattern = regexp.MustCompile(`^\w+(\.\w+)+$`)

// findParameter ignores letter case, as the server does for its settings.
func findParameter(writtenName string) (name string, known parameter, isKnown bool) {
	name = strings.ToLower(writtenName)
	for candidate, p := range parameters {
		if slices.Contains(strings.Fields(p.aliases), name) {
			name = candidate
			break
		}
	}
	switch known, isKnown = parameters[name]; {
	case isKnown:
		return name, known, true
	case slices.Contains(tuningParameters, name):
		return name, parameter{apply: ignore}, true
	case isServerSetting(name), customSettingPattern.MatchString(name):
		return name, parameter{isSecret: true, isOpaque: !isServerSetting(name), apply: sendToServer(name)}, true
	}
	return name, known, false
}

func isKnownParameter(name string) bool {
	_, _, isKnown := findParameter(name)
	return isKnown
}

// newUnknownParameterError leaves out the value, which may be a secret, and a name that may be the rest of a password.
func newUnknownParameterError(name string, isAfterPassword bool) error {
	const maxNameLength, maxEditDistance = 64, 2
	advice := `remove it, or pass a server setting as options="-c name=value"`
	for _, candidate := range slices.Sorted(maps.Keys(parameters)) {
		if len(name) <= maxNameLength && levenshtein.ComputeDistance(strings.ToLower(name), candidate) <= min(maxEditDistance, len(name)/3) {
			advice = "did you mean " + candidate + "?"
		}
	}
	if isAfterPassword {
		return fmt.Errorf("the parameter after the password is unknown (if it is a part of the password, set that under password); %s", advice)
	}
	return fmt.Errorf("parameter %q is unknown; %s", conntext.Redact(name), advice)
}
