package jobs

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/preheat/preheat/internal/human"
)

// Param is a query parameter, as the text that PostgreSQL reads.
type Param struct {
	Name  string
	Value string
	// IsList says that the file gives a list, which Value holds as an array.
	IsList bool
	// From is empty for a constant. Otherwise the runner computes Value before each run.
	From ParamSource
	// Limit is the number of IDs that a HotKeys param binds, at most.
	Limit int
}

// ParamSource is the origin of a computed param's value.
type ParamSource string

// EffectiveTime is the time that a run's values are for.
const EffectiveTime ParamSource = "effective_time"

// HasParamFrom reports whether any of the job's params is computed from source.
func (j *Job) HasParamFrom(source ParamSource) bool {
	return slices.ContainsFunc(j.Params, func(param Param) bool { return param.From == source })
}

var arrayEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// FormatArray returns the PostgreSQL array literal of elements, which is the Value of a list param.
func FormatArray(elements []string) string {
	quoted := make([]string, len(elements))
	for i, element := range elements {
		quoted[i] = `"` + arrayEscaper.Replace(element) + `"`
	}
	return "{" + strings.Join(quoted, ",") + "}"
}

// WithBoundParams returns a copy of the job whose query is bound to params. It has the same Digest.
func (j *Job) WithBoundParams(params []Param) *Job {
	bound := *j
	bound.Params, bound.declaredParams = params, j.getDeclaredParams()
	return &bound
}

// WithDeclaredConstants returns a copy of the job in which the constant params have the values of the jobs file again.
func (j *Job) WithDeclaredConstants() *Job {
	restored := j.WithBoundParams(slices.Clone(j.Params))
	for i, declared := range j.getDeclaredParams() {
		if restored.Params[i].From = declared.From; declared.From == "" {
			restored.Params[i].Value = declared.Value
		}
	}
	return restored
}

func (j *Job) getDeclaredParams() []Param {
	if j.declaredParams != nil {
		return j.declaredParams
	}
	return j.Params
}

// WithParams returns a copy of the job in which some params have other, constant values. It has the same Digest.
// One whose default is a list takes "1,2,3" as well as an array such as "{1,2,3}".
func (j *Job) WithParams(values map[string]string) (*Job, error) {
	changed := j.WithBoundParams(slices.Clone(j.Params))
	var names []string
	for _, param := range j.Params {
		names = append(names, param.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		i, value := slices.Index(names, name), values[name]
		if i < 0 {
			return nil, fmt.Errorf("%w param %q of job %q; %s", ErrUnknown, name, j.Name, human.SuggestName(name, names))
		}
		if j.Params[i].IsList && !strings.HasPrefix(value, "{") {
			value = "{" + value + "}"
		}
		changed.Params[i].Value, changed.Params[i].From = value, ""
	}
	return changed, nil
}
