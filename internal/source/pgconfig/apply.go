package pgconfig

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lib/pq"
)

// applyFunc applies a parameter's value, which is not empty. Its error continues a sentence that starts with the setting.
type applyFunc func(c *Config, value string) error

// choices maps values, separated by spaces, to what they do.
type choices map[string]applyFunc

const (
	trueValues  = "true 1 on yes"
	falseValues = "false 0 off no"
	otherValues = ""
)

func applyChoice(all choices) applyFunc {
	return func(c *Config, value string) error {
		var supported []string
		for values, apply := range all {
			for _, candidate := range strings.Fields(values) {
				if strings.EqualFold(candidate, value) {
					return apply(c, candidate)
				}
				if apply(&Config{}, candidate) == nil {
					supported = append(supported, candidate)
				}
			}
		}
		if apply, hasDefault := all[otherValues]; hasDefault {
			return apply(c, value)
		}
		slices.Sort(supported)
		return fmt.Errorf("is not supported; write one of %s", strings.Join(supported, ", "))
	}
}

func acceptSetting(*Config, string) error { return nil }

func newConfigSetter(change func(*Config)) applyFunc {
	return func(c *Config, _ string) error {
		change(c)
		return nil
	}
}

func refuseSetting(advice string) applyFunc {
	return func(*Config, string) error { return fmt.Errorf("is not supported; %s", advice) }
}

var ignore = ignoreBecause("it can be removed")

func ignoreBecause(explanation string) applyFunc {
	return newConfigSetter(func(c *Config) { c.Notes = append(c.Notes, c.currentSetting+" has no effect; "+explanation) })
}

func setText(getField func(*Config) *string) applyFunc {
	return func(c *Config, value string) error {
		*getField(c) = value
		return nil
	}
}

// setNumber keeps the default for a number that is not positive.
func setNumber(set func(*Config, int)) applyFunc {
	return func(c *Config, value string) error {
		number, err := strconv.ParseInt(strings.TrimSpace(value), 10, 32)
		if err != nil {
			return errors.New("is not a whole number; write one with no unit")
		}
		if number > 0 {
			set(c, int(number))
		}
		return nil
	}
}

func sendToServer(name string) applyFunc {
	return func(c *Config, value string) error {
		c.driver.Runtime[name] = value
		return nil
	}
}

// setSchema applies Prisma's parameter, which is one name whose letter case counts.
func setSchema(c *Config, value string) error {
	c.SearchPath = cmp.Or(c.SearchPath, pq.QuoteIdentifier(value))
	return nil
}

func setRole(role pq.TargetSessionAttrs) applyFunc {
	return newConfigSetter(func(c *Config) { c.TargetRole = role })
}

func setSSLMode(c *Config, value string) error {
	c.driver.SSLMode, c.TLSSetting = pq.SSLMode(value), c.currentSetting
	return nil
}

func requireTLS(mode pq.SSLMode) applyFunc {
	return newConfigSetter(func(c *Config) { c.tlsRequirements = append(c.tlsRequirements, tlsRequirement{c.currentSetting, mode}) })
}

// enableVerifiedTLS applies ssl=true, which verifies the certificate in JDBC and node-postgres unless sslmode is set.
func enableVerifiedTLS(c *Config, value string) error {
	c.verifyingSetting = c.currentSetting
	return requireTLS(pq.SSLModeRequire)(c, value)
}

var allowInvalidCertificate = newConfigSetter(func(c *Config) { c.allowsInvalidCertificate = true })

func setDirectTLS(c *Config, value string) error {
	c.driver.SSLNegotiation = pq.SSLNegotiationDirect
	return requireTLS(pq.SSLModeRequire)(c, value)
}

func setTLSVersion(getField func(*Config) *pq.SSLProtocolVersion) applyFunc {
	return applyChoice(choices{"TLSv1 TLSv1.0 TLSv1.1 TLSv1.2 TLSv1.3": func(c *Config, value string) error {
		if *getField(c) = pq.SSLProtocolVersion(value); value == "TLSv1" {
			*getField(c) = pq.SSLProtocolVersionTLS10
		}
		return nil
	}})
}
