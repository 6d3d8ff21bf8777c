package web

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/preheat/preheat/internal/readiness"
)

// lowestContrastScript returns the lowest WCAG contrast ratio of any visible HTML text.
const lowestContrastScript = `(() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const getLuminance = (colors) => {
    for (const color of colors) { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => v <= 10 ? v / 3294.6 : ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const listBackgrounds = (e) => e ? [...listBackgrounds(e.parentElement), getComputedStyle(e).backgroundColor] : [];
  const hasText = (e) => e.offsetHeight && [...e.childNodes].some((n) => n.nodeType == 3 && n.nodeValue.trim());
  return Math.min(...[...document.querySelectorAll("#page *")].filter(hasText).slice(0, 200).map((e) => {
    const ratio = getLuminance([getComputedStyle(e).color]) / getLuminance(listBackgrounds(e));
    return Math.max(ratio, 1 / ratio);
  }));
})()`

// The steps share one browser, because starting it takes most of the time.
func TestPageInABrowserBehindASubPath(t *testing.T) {
	t.Parallel()
	report := newHostileReport(t)
	report.Daemons[0].ReloadError = strings.Repeat("jobs.yaml:1: an error\n", 9) + "jobs.yaml:10: the last error"
	for i := range 2 * jobsPerPage {
		report.Jobs = append(report.Jobs, newWarmJob(t, fmt.Sprint("job", i), "@hourly"))
	}
	var upstream atomic.Pointer[http.Handler]
	setUpstream := func(handler http.Handler) { upstream.Store(&handler) }
	setUpstream(Handler(&fakeSource{report: report}))
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/ops/preheat" {
			http.NotFound(w, r)
			return
		}
		r.URL.Path = "/"
		(*upstream.Load()).ServeHTTP(w, r)
	}))
	defer proxy.Close()
	pageURL, b := proxy.URL+"/ops/preheat", startBrowser(t)
	b.sendCommand("Emulation.setDeviceMetricsOverride", params{"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": false})

	for _, query := range []string{buildJobLink(hostile), ""} {
		b.openURL(pageURL + query)
		assert.Equal(t, "true", b.evaluateScript(`document.documentElement.scrollWidth <= 320`), "fits 320 px")
		assert.Equal(t, "2", b.evaluateScript(`document.querySelectorAll("img, script").length`), "only the page's own icon and script")
		assert.Equal(t, "10", b.evaluateScript(`document.querySelectorAll(".alert li").length`), "one line for each reload error")
		for scheme, background := range map[string]string{"light": "rgb(245, 245, 244)", "dark": "rgb(15, 16, 19)"} {
			b.sendCommand("Emulation.setEmulatedMedia", params{"features": []params{{"name": "prefers-color-scheme", "value": scheme}}})
			assert.Equal(t, background, b.evaluateScript(`getComputedStyle(document.body).backgroundColor`))
			contrast, _ := strconv.ParseFloat(b.evaluateScript(lowestContrastScript), 64)
			assert.InDelta(t, 12.75, contrast, 8.25, "%s: the contrast must be from 4.5 to 21", scheme)
		}
	}

	const storeFocus = `window.focused = document.activeElement, window.focusedTop = focused.getBoundingClientRect().top`
	const isFocusUnmoved = `document.activeElement == focused && Math.abs(focused.getBoundingClientRect().top - focusedTop) <= 1`
	b.evaluateScript(`$("[rel=next]").focus()`)
	b.evaluateScript(storeFocus)
	b.pressEnter()
	b.waitUntilTrue(`$("#top-pages span").textContent == "51 to 100 of 101"`)
	assert.Equal(t, "true", b.evaluateScript(isFocusUnmoved), "paging keeps the focus and the scroll position")

	b.evaluateScript(`$("[name=q]").focus()`)
	b.evaluateScript(storeFocus)
	b.sendCommand("Input.insertText", params{"text": "job7:42"})
	b.waitUntilTrue(`$("#rows").querySelectorAll("article").length == 1`)
	assert.Equal(t, "true", b.evaluateScript(isFocusUnmoved), "searching does not move the search box")

	// The next response has no alert and a shorter headline.
	b.evaluateScript(`$("h3 a").focus(), getSelection().selectAllChildren($(".name code"))`)
	b.evaluateScript(storeFocus)
	setUpstream(newHandlerForJobs(report.Jobs[1:]...))
	b.evaluateScript(`refreshPage()`)
	b.waitUntilTrue(`$("h1").innerText == "Ready for sale in 6h"`)
	assert.Equal(t, "true", b.evaluateScript(isFocusUnmoved), "a refresh keeps the focus and its position")
	assert.Equal(t, "job7:{id}", b.evaluateScript(`getSelection()`), "a refresh keeps the selection")

	const isOutageInView = `document.elementFromPoint(160, 10).closest("[role=alert]") != null && !/Ready/.test(document.title + document.body.innerText)`
	cachedBody := sendRequest(*upstream.Load(), "GET", "/").Body.Bytes()
	for _, failingHandler := range []http.Handler{
		http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "a proxy's error page", http.StatusBadGateway)
		}),
		http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(cachedBody) }),
		Handler(&fakeSource{report: readiness.Report{}, err: errors.New("cannot reach redis")}),
	} {
		setUpstream(failingHandler)
		b.evaluateScript(`refreshPage().then(refreshPage)`)
		b.waitUntilTrue(isOutageInView)
		setUpstream(newHandlerForJobs(report.Jobs[1:]...))
		b.evaluateScript(`refreshPage()`)
		b.waitUntilTrue(`$("h1").innerText == "Ready for sale in 6h" && $("#offline").hidden && !$("#outage")`)
	}
	assert.Empty(t, b.errorEvents)
}
