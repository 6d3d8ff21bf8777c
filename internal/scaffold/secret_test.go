package scaffold

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/preheat/preheat/internal/source"
)

func TestSecretsAreRecognizedByNameAndType(t *testing.T) {
	t.Parallel()
	for name := range strings.FieldsSeq(`password PasswordHash encrypted_password password_digest passwd pwd user_pass api_key apiKey APIKey
		apikey access_token accesstoken refreshToken client_secret secret_key private_key salt totp_secret otp ssn card_number cvv
		recovery_codes session_id hash credentials reset_token2 SecurityStamp`) {
		assert.True(t, looksLikeSecret(source.RelationColumn{Name: name, TypeName: "text"}), name)
	}
	for name := range strings.FieldsSeq(`id key name secretary passenger compass shipping spinner basalt tokenizer sort_key content_hash
		author postal_code keywords monkey public_key`) {
		assert.False(t, looksLikeSecret(source.RelationColumn{Name: name, TypeName: "text"}), name)
	}
	for name, typeName := range map[string]string{"password_changed_at": "timestamptz", "has_password": "bool", "token_id": "int8", "tokenCount": "int4"} {
		assert.False(t, looksLikeSecret(source.RelationColumn{Name: name, TypeName: typeName}), name)
	}
	assert.True(t, looksLikeSecret(source.RelationColumn{Name: "pin", TypeName: "int4"}))
}
