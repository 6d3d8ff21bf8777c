package web

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/internal/test/servers"
	"github.com/preheat/preheat/internal/test/testenv"
)

// browser is one tab of a headless Chromium, driven through the DevTools protocol on a pipe.
type browser struct {
	t         *testing.T
	commands  *os.File
	replies   *bufio.Reader
	lastID    int
	sessionID string
	// errorEvents are the tab's uncaught exceptions and violations of the content security policy.
	errorEvents []string
}

type params = map[string]any

func startBrowser(t *testing.T) *browser {
	chromium, err := servers.FindProgram("PREHEAT_CHROMIUM", "chromium")
	testenv.RequireStarted(t, err)
	// Child processes may still write to the profile after the browser exits, which would fail t.TempDir's cleanup.
	profileDirectory, err := os.MkdirTemp("", "preheat-chromium")
	require.NoError(t, err)
	process := exec.Command(chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir="+profileDirectory, "--remote-debugging-pipe",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
	if os.Geteuid() == 0 {
		process.Args = append(process.Args, "--no-sandbox") // it does not start as root otherwise
	}
	commandReader, commandWriter, err := os.Pipe()
	require.NoError(t, err)
	replyReader, replyWriter, err := os.Pipe()
	require.NoError(t, err)
	require.NoError(t, replyReader.SetReadDeadline(time.Now().Add(3*time.Minute)))
	process.ExtraFiles = []*os.File{commandReader, replyWriter}
	require.NoError(t, process.Start())
	commandReader.Close()
	replyWriter.Close()
	t.Cleanup(func() {
		commandWriter.Close() // makes Chromium exit
		replyReader.Close()
		defer time.AfterFunc(testenv.WaitTimeout, func() { _ = process.Process.Kill() }).Stop()
		_ = process.Wait()
		_ = os.RemoveAll(profileDirectory)
	})

	b := &browser{t: t, commands: commandWriter, replies: bufio.NewReader(replyReader)}
	targetID := b.sendCommand("Target.createTarget", params{"url": "about:blank"}).TargetID
	b.sessionID = b.sendCommand("Target.attachToTarget", params{"targetId": targetID, "flatten": true}).SessionID
	b.sendCommand("Runtime.enable", params{})
	b.sendCommand("Log.enable", params{})
	b.sendCommand("Emulation.setFocusEmulationEnabled", params{"enabled": true})
	return b
}

// commandResult has the fields of all the results that the tests use.
type commandResult struct {
	TargetID, SessionID string
	Result              struct{ Value string }
	ExceptionDetails    json.RawMessage
}

func (b *browser) sendCommand(method string, commandParams params) commandResult {
	b.t.Helper()
	b.lastID++
	command := params{"id": b.lastID, "method": method, "params": commandParams}
	if b.sessionID != "" {
		command["sessionId"] = b.sessionID
	}
	text, err := json.Marshal(command)
	require.NoError(b.t, err)
	_, err = b.commands.Write(append(text, 0))
	require.NoError(b.t, err)
	for {
		text, err := b.replies.ReadBytes(0)
		require.NoError(b.t, err, method)
		var reply struct {
			ID     int
			Method string
			Params struct{ Entry struct{ Source string } }
			Result commandResult
			Error  json.RawMessage
		}
		require.NoError(b.t, json.Unmarshal(text[:len(text)-1], &reply))
		if reply.Method == "Runtime.exceptionThrown" || reply.Params.Entry.Source == "security" {
			b.errorEvents = append(b.errorEvents, string(text))
		}
		if reply.ID == b.lastID {
			require.Empty(b.t, string(reply.Error)+string(reply.Result.ExceptionDetails), commandParams)
			return reply.Result
		}
	}
}

// evaluateScript returns the value of a JavaScript expression, or of its promise, as a string.
func (b *browser) evaluateScript(expression string) string {
	b.t.Helper()
	return b.sendCommand("Runtime.evaluate", params{"expression": "(async ($) => String(await (" + expression + ")))(s => document.querySelector(s))", "awaitPromise": true}).Result.Value
}

func (b *browser) waitUntilTrue(expression string) {
	b.t.Helper()
	testenv.WaitUntil(b.t, expression, func() bool { return b.evaluateScript(expression) == "true" })
}

func (b *browser) openURL(url string) {
	b.t.Helper()
	b.sendCommand("Page.navigate", params{"url": url})
	b.waitUntilTrue(`document.readyState == "complete" && typeof refreshPage == "function"`)
}

func (b *browser) pressEnter() {
	b.sendCommand("Input.dispatchKeyEvent", params{"type": "keyDown", "key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13})
	b.sendCommand("Input.dispatchKeyEvent", params{"type": "keyUp", "key": "Enter", "windowsVirtualKeyCode": 13})
}
