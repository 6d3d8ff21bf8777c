package jobs

import _ "embed" // for Schema

// Schema is the JSON Schema of a jobs file, for editors. The parser is stricter, and reads more spellings.
//
//go:embed schema.json
var Schema string
