package load

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/preheat/preheat/internal/cache"
	"github.com/preheat/preheat/internal/load/keylist"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/jobs"
)

// pruner sorts a job's listed keys by what may be done with them.
type pruner struct {
	*runner.Env
	runner.PruneOptions
	registry *KeyRegistry
	log      *keyLog

	deletedKeys, sharedKeys *keyQueue
	// keptCounts counts the keys that must stay listed, by the reason.
	keptCounts map[string]int
}

// Prune deletes the keys with no TTL that a job of this name has listed, unless another
// job lists them too. It needs no database, and the job need not be in the file.
func Prune(ctx context.Context, env *runner.Env, options runner.PruneOptions) (result jobs.Result, err error) {
	target, err := env.OpenTarget(ctx)
	if err != nil {
		return result, err
	}
	p := &pruner{Env: env, PruneOptions: options, log: newKeyLog(), keptCounts: map[string]int{}}
	defer p.log.close()
	p.deletedKeys, p.sharedKeys = p.log.newKeyQueue(), p.log.newKeyQueue()
	p.registry = NewKeyRegistry(target, env.Job, keylist.ListName, keylist.AddPersistent)
	if err := p.registry.readKeys(ctx, p.log, nil); err != nil {
		return result, err
	}
	isSealed := len(p.registry.seals) > 0
	if !isSealed {
		if err := p.registry.readBackup(ctx, p.log); err != nil || p.log.isEmpty() && p.registry.length == 0 {
			return result, err
		}
		result.Warnings = append(result.Warnings, fmt.Sprintf(
			"job %q has not completed a run since its key list was created, so older keys may remain", env.Job.Name))
	}
	catalog, err := keylist.ReadCatalog(ctx, env.Cache, env.Config.Jobs)
	if err != nil {
		return result, err
	}
	if err := p.classifyKeys(ctx, maps.Clone(catalog)); err != nil {
		return result, err
	}
	if options.DryRun {
		err = p.deletedKeys.forEachKey(func(key []byte, _ cache.Role) error {
			result.AddDeletionSample(string(key))
			return nil
		})
	} else {
		err = p.removeKeys(ctx, p.deletedKeys, true)
	}
	if err != nil {
		return result, err
	}
	if result.PrunedCount = int64(p.deletedKeys.keyCount); p.sharedKeys.keyCount > 0 {
		result.Warnings = append(result.Warnings, fmt.Sprintf("%d keys were not deleted, because another job's key list has them too", p.sharedKeys.keyCount))
	}
	hasExpiringKeys := slices.ContainsFunc(p.registry.labels, func(label keylist.Label) bool { return !isPersistent(label) })
	if hasExpiringKeys && !options.RetiredOnly {
		result.Warnings = append(result.Warnings, "the keys of a warm-up are not deleted, since they expire")
	}
	if options.DryRun {
		return result, p.newKeptKeysError()
	}
	// A warm-up's list stays as long as its keys, so that a later run can prune them.
	if len(p.keptCounts) > 0 || options.RetiredOnly || hasExpiringKeys {
		return result, errors.Join(p.unlistRemovedKeys(ctx), p.newKeptKeysError())
	}
	p.registry.length = 0
	if p.registry.backup != nil {
		p.registry.backup.length = 0
	}
	return result, errors.Join(p.registry.rollBack(ctx), catalog.Unregister(ctx, env.Cache, env.Job.Name))
}

func (p *pruner) classifyKeys(ctx context.Context, catalog keylist.Catalog) error {
	isSelected := func(label keylist.Label) bool {
		return isPersistent(label) && (!p.RetiredOnly || p.registry.isRetired(label))
	}
	if err := catalog.AddScannedLists(ctx, p.Cache); err != nil {
		return err
	}
	delete(catalog, p.Job.Name)
	owners := keylist.NewOwners(p.Cache, catalog)
	unsealedJobs, err := p.listUnsealedJobs(ctx, owners)
	if err != nil {
		return err
	}
	return p.log.forEachKey(ctx, func(facts *keyFacts) error {
		label, isListed := p.registry.getLabel(facts)
		if !isListed || !isSelected(label) {
			return nil
		}
		key := facts.key
		owner, err := owners.FindOwner(ctx, key)
		if err != nil {
			return err
		}
		possibleOwner := slices.IndexFunc(unsealedJobs, func(job *jobs.Job) bool { return job.MatchesKey(string(key)) })
		switch {
		case owner != "":
			return p.sharedKeys.addKey(key, cache.Main)
		case label.Template != p.registry.label.Template && slices.Contains(p.LiveTemplates, label.Template):
			p.keptCounts[fmt.Sprintf("a live daemon runs the job with the key template %q; remove it from that daemon's file first", label.Template)]++
		case !p.Force && possibleOwner >= 0:
			p.keptCounts[fmt.Sprintf("they match the key of job %q, which has not completed a run; run it first, or add --force", unsealedJobs[possibleOwner].Name)]++
		default:
			return p.deletedKeys.addKey(key, cache.Main)
		}
		return nil
	})
}

func (p *pruner) removeKeys(ctx context.Context, keys *keyQueue, shouldDelete bool) error {
	return keys.forEachChunk(maxChunkKeys, func(chunk *KeyIndex) error {
		return p.registry.removeKeys(ctx, p.log, chunk, acceptAll, shouldDelete)
	})
}

// listUnsealedJobs returns the file's jobs whose lists do not show which of the listed keys they need.
func (p *pruner) listUnsealedJobs(ctx context.Context, owners *keylist.Owners) (unsealedJobs []*jobs.Job, err error) {
	for _, job := range p.Config.Jobs {
		isSealed := true
		if job.Name == p.Job.Name && p.RetiredOnly {
			_, isSealed = p.registry.GetSeal()
		} else if job.Name != p.Job.Name && job.Shape() != nil {
			if isSealed, err = owners.HasSealedList(ctx, job.Name); err != nil {
				return nil, err
			}
		}
		if !isSealed {
			unsealedJobs = append(unsealedJobs, job)
		}
	}
	return unsealedJobs, nil
}

// unlistRemovedKeys updates a list that stays.
func (p *pruner) unlistRemovedKeys(ctx context.Context) error {
	if p.deletedKeys.keyCount+p.sharedKeys.keyCount == 0 {
		return nil
	}
	if err := p.removeKeys(ctx, p.sharedKeys, false); err != nil {
		return err
	}
	return p.registry.replaceBackup(ctx, p.log, func(facts *keyFacts) (keylist.Label, bool) {
		label, isListed := p.registry.getLabel(facts)
		return label, isListed && facts.outcome != outcomeUnlisted
	}, time.Time{})
}

func (p *pruner) newKeptKeysError() (err error) {
	for _, reason := range slices.Sorted(maps.Keys(p.keptCounts)) {
		err = errors.Join(err, fmt.Errorf("%d keys were not deleted, because %s", p.keptCounts[reason], reason))
	}
	return err
}
