package cli

import (
	"github.com/preheat/preheat/bloomrebuild"
	"github.com/preheat/preheat/internal/counter"
	"github.com/preheat/preheat/internal/follow"
	"github.com/preheat/preheat/internal/hotkeys"
	"github.com/preheat/preheat/internal/notify"
	"github.com/preheat/preheat/internal/querycheck"
	"github.com/preheat/preheat/internal/request"
	"github.com/preheat/preheat/internal/runner"
	"github.com/preheat/preheat/internal/switchover"
	"github.com/preheat/preheat/internal/ttl"
	"github.com/preheat/preheat/refresh"
	"github.com/preheat/preheat/warmup"
)

// These are the only lists of the kinds of job and of the daemon's services.
var (
	kinds = runner.Kinds{
		"warmup":  warmup.Kind{},
		"refresh": refresh.Kind{},
		"bloom":   runner.FilterKind(bloomrebuild.Kind{}),
		"request": request.Kind{},
		"spread":  ttl.Kind{},
		"counter": runner.ServiceKind(counter.Kind{}),
	}
	services = []runner.Service{refresh.DeleteQueue{}, switchover.Service{}, follow.Service{Kinds: kinds}, counter.Service{}, hotkeys.Learner{}, querycheck.Service{Kinds: kinds}, notify.Service{Kinds: kinds}}
)
