package request

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/preheat/preheat/internal/httpclient"
	"github.com/preheat/preheat/jobs"
)

const maxRedirectCount = 5

var (
	errOtherHost        = errors.New("a redirect to another host, which is not followed")
	errTooManyRedirects = errors.New("too many redirects")
)

// response is the result of one attempt.
type response struct {
	// failure is empty for a success. It contains no URL, header or body.
	failure string
	// isOverload is true for a failure that less load may resolve.
	isOverload bool
	// isRateLimit is true if the application asked for a pause, and retryAfter is its length if it gave one.
	isRateLimit bool
	retryAfter  time.Duration
	latency     time.Duration
	// redirectTarget is the URL that answered, if that is not the requested one.
	redirectTarget *url.URL
}

type client struct {
	http    *http.Client
	timeout time.Duration
}

func newClient(settings *jobs.Request) client {
	return client{&http.Client{Transport: httpclient.NewTransport(settings.Concurrency), CheckRedirect: checkRedirect}, settings.Timeout}
}

func checkRedirect(next *http.Request, previous []*http.Request) error {
	if !isSameHost(previous[len(previous)-1].URL, next.URL) {
		return errOtherHost
	}
	if len(previous) > maxRedirectCount {
		return errTooManyRedirects
	}
	next.Header.Del("Referer") // it would copy the URL's secrets into logs
	return nil
}

// isSameHost also accepts the step from HTTP to HTTPS on their default ports.
func isSameHost(from, to *url.URL) bool {
	fromAddress, toAddress := formatAddress(from), formatAddress(to)
	return fromAddress == toAddress ||
		strings.EqualFold(from.Hostname(), to.Hostname()) && from.Scheme == "http" && to.Scheme == "https" && getPort(from) == "80" && getPort(to) == "443"
}

func formatAddress(u *url.URL) string {
	return u.Scheme + "://" + net.JoinHostPort(strings.ToLower(u.Hostname()), getPort(u))
}

func getPort(u *url.URL) string {
	switch {
	case u.Port() != "":
		return u.Port()
	case u.Scheme == "https":
		return "443"
	}
	return "80"
}

// sendRequest reads the whole body, since an application or a proxy may cache only a response that was completed.
func (c client) sendRequest(request *http.Request) (result response) {
	startedAt := time.Now()
	ctx, cancel := context.WithTimeout(request.Context(), c.timeout)
	defer cancel()
	reply, err := c.http.Do(request.WithContext(ctx))
	if err == nil {
		_, err = io.Copy(io.Discard, reply.Body)
		reply.Body.Close()
		if reply.Request.Response != nil && reply.Request.URL.RequestURI() != request.URL.RequestURI() {
			result.redirectTarget = reply.Request.URL
		}
	}
	result.latency = time.Since(startedAt)
	switch {
	case errors.Is(err, errOtherHost), errors.Is(err, errTooManyRedirects):
		result.failure = errors.Unwrap(err).Error()
	case err != nil:
		result.failure, result.isOverload = httpclient.DescribeError(err), true
	case reply.StatusCode/100 != 2:
		result.failure, result.retryAfter = httpclient.FormatStatus(reply.StatusCode), httpclient.ParseRetryAfter(reply.Header, time.Now())
		result.isRateLimit = reply.StatusCode == http.StatusTooManyRequests || reply.StatusCode >= 500 && result.retryAfter > 0
		result.isOverload = result.isRateLimit || reply.StatusCode >= http.StatusBadGateway && reply.StatusCode <= http.StatusGatewayTimeout
	}
	return result
}
