package source

import (
	"github.com/preheat/preheat/internal/sqltext"
	"github.com/preheat/preheat/jobs"
)

// RemoveJobLimit returns a copy of job without its query's outermost LIMIT, if it has one, and without the params
// of that clause.
func RemoveJobLimit(job *jobs.Job) (unlimited *jobs.Job, hadLimit bool) {
	unlimited = new(*job)
	if unlimited.Query, hadLimit = sqltext.RemoveLimit(job.Query); !hadLimit {
		return unlimited, false
	}
	query, oldNumbers := sqltext.RenumberParams(unlimited.Query)
	unlimited.Query, unlimited.Params = query, make([]jobs.Param, len(oldNumbers))
	for i, oldNumber := range oldNumbers {
		unlimited.Params[i] = job.Params[oldNumber-1]
	}
	return unlimited, true
}
