package load

import (
	"context"
	"fmt"
	"time"

	"github.com/preheat/preheat/internal/human"
	"github.com/preheat/preheat/internal/runner"
)

// A switch covers the keys on the job's key list. If Redis loses that list, the next run lists only the keys of its own
// result, and the job's other keys would keep their values through a switch. The job cannot prove that it wrote them, so it
// does not delete them. From the next switch on, runs and verifications scan for them, and are unchecked until none is stale.

// findKeyListLoss returns the effective time at which the key list was found lost; zero if it is complete.
// A follower makes its own scan after each switch.
func (r *Run) findKeyListLoss() (lostAt time.Time, needsScan bool) {
	if r.Job.Follow != nil {
		return time.Time{}, false
	}
	lostAt = r.KeyListLostAt
	if _, isSealed := r.Registry.GetSeal(); lostAt.IsZero() && !isSealed && r.ExpectsKeyList {
		lostAt = r.EffectiveTime
	}
	return lostAt, !lostAt.IsZero() && (r.IsAfterSwitch || !r.ValuesChangedAt.Before(lostAt))
}

// recordKeyListLoss precedes the seal, so that the run after a failed one detects the loss again.
func (r *Run) recordKeyListLoss(ctx context.Context) error {
	lostAt, needsScan := r.findKeyListLoss()
	if !needsScan {
		r.Result.KeyListLostAt = lostAt
		return nil
	}
	// Force accepts only the keys that an earlier run has reported.
	if r.Force && !r.KeyListLostAt.IsZero() && !r.IsAfterSwitch {
		return nil
	}
	reason, err := r.reportStaleUnlistedKeys(ctx, nil)
	if reason != "" {
		r.Result.UncheckedReason, r.Result.KeyListLostAt = reason, lostAt
	}
	return err
}

func (v *Verifier) verifyUnlistedKeys(ctx context.Context) error {
	if _, needsScan := v.findKeyListLoss(); !needsScan && !v.options.ScansFills {
		return nil
	}
	reason, err := v.reportStaleUnlistedKeys(ctx, v.options.OnFault)
	if reason != "" {
		v.Result.Check.UncheckedReason = reason
	}
	return err
}

// reportStaleUnlistedKeys passes to visit, which may be nil, the keys of the job's templates that are on no key list and
// have no row or differ from it. It returns "" if there is none.
func (r *Run) reportStaleUnlistedKeys(ctx context.Context, visit func(key string)) (uncheckedReason string, err error) {
	loader, env := *r.Loader, *r.Env
	loader.Env, env.DefinitionChanged = &env, false // a key of another type is never the job's
	p := &fillPruner{
		Run: loader.newRun(nil), scan: runner.FillScan{ComparesValues: true},
		fileLoader: loader.withJob(r.Job.WithDeclaredConstants()), onUncheckedKey: visit,
	}
	defer p.log.close()
	candidates, err := p.findCandidates(ctx)
	for _, keys := range []*keyQueue{candidates.expiringKeys, candidates.protectedKeys} {
		if err == nil {
			err = p.pruneGroup(ctx, candidateGroup{keys: keys, mayDelete: func(int64) bool { return false }})
		}
	}
	if err != nil || p.unchecked.KeyCount == 0 {
		return "", err
	}
	r.Result.Warnings = append(r.Result.Warnings, fmt.Sprintf("keys on no key list may have values from before a switch, such as %.200q", p.unchecked.Examples))
	cause := "the job's key list was lost"
	if r.Job.Follow != nil {
		cause = "the application has filled keys"
	}
	return fmt.Sprintf(cause+", and %[1]s may have values from before a switch; "+
		"run `preheat verify %[2]s --list-keys | preheat invalidate -`, and then `preheat run %[2]s`",
		human.FormatCount(p.unchecked.KeyCount, "unlisted key"), r.Job.Name), nil
}
