package metrics

import (
	"context"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/preheat/preheat/internal/readiness"
)

// The readiness gauges are computed for each scrape, because keys expire without an event that would update them.
const (
	warmName          = "preheat_warm"
	readinessName     = "preheat_readiness"
	evidenceTimeName  = "preheat_readiness_evidence_timestamp_seconds"
	queryFailingName  = "preheat_query_check_failing"
	switchOverdueName = "preheat_switch_overdue"
)

// ReadinessFunc returns each job's readiness by name. isReadable is false if Redis could not be read.
type ReadinessFunc func(context.Context) (assessments map[string]readiness.Assessment, isReadable bool)

// Handler serves the metrics. While Redis cannot be read, it omits the gauges that describe the cache's content.
func (m *Metrics) Handler(readAssessments ReadinessFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assessments, isReadable := readAssessments(r.Context())
		gatherers := prometheus.Gatherers{m.registry, buildReadinessRegistry(assessments), buildFollowRegistry(assessments)}
		if isReadable {
			gatherers = append(gatherers, m.contentRegistry)
		}
		promhttp.HandlerFor(gatherers, promhttp.HandlerOpts{}).ServeHTTP(w, r)
	})
}

func buildReadinessRegistry(assessments map[string]readiness.Assessment) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	warm := registerGauge(registry, warmName, "1 if most of the job's keys are in the cache; 0 also while Redis cannot be read.", jobLabel)
	status := registerGauge(registry, readinessName, "1 for the job's current status: ready, not_ready or unchecked.", jobLabel, "status")
	evidenceTime := registerGauge(registry, evidenceTimeName, "The time of the run, verify or key sample that decided the status.", jobLabel)
	queryFailing := registerGauge(registry, queryFailingName, "1 while the last check of the job's query has failed; otherwise no series.", jobLabel)
	switchOverdue := registerGauge(registry, switchOverdueName, "1 while the cache has the values from before a switch that is due; otherwise no series.", jobLabel)
	serviceGauges := map[string]*prometheus.GaugeVec{}
	for jobName, assessment := range assessments {
		for _, gauge := range assessment.Gauges {
			if serviceGauges[gauge.Name] == nil {
				serviceGauges[gauge.Name] = registerGauge(registry, gauge.Name, gauge.Help, jobLabel)
			}
			serviceGauges[gauge.Name].WithLabelValues(jobName).Set(gauge.Value)
		}
		if assessment.IsQueryFailing {
			queryFailing.WithLabelValues(jobName).Set(1)
		}
		if assessment.IsSwitchOverdue {
			switchOverdue.WithLabelValues(jobName).Set(1)
		}
		warm.WithLabelValues(jobName).Set(convertBool(assessment.IsWarm))
		for _, candidate := range readiness.Statuses {
			status.WithLabelValues(jobName, string(candidate)).Set(convertBool(assessment.Status == candidate))
		}
		if !assessment.EvidenceAt.IsZero() {
			evidenceTime.WithLabelValues(jobName).Set(convertToUnixSeconds(assessment.EvidenceAt))
		}
	}
	return registry
}

func registerGauge(registry *prometheus.Registry, name, help string, labels ...string) *prometheus.GaugeVec {
	vec := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	registry.MustRegister(vec)
	return vec
}
