// Package manual_test checks the examples and the links of the README and the docs.
package manual_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/preheat/preheat/jobs"
)

const rootDirectory = "../../.."

var (
	codeBlock = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	codeSpan  = regexp.MustCompile("`[^`\n]*`")
	link      = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// nonAnchorCharacters are those that GitHub drops from a heading.
	nonAnchorCharacters = regexp.MustCompile(`[^\pL\pN _-]`)
	pageReference       = regexp.MustCompile(`\bdocs/[\w-]+\.md(#[\w-]+)?`)
	topLevelSetting     = regexp.MustCompile(`(?m)^(postgres|databases|redis|state|notify|jobs):`)
)

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func listPages(t *testing.T) (paths []string) {
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		matches, err := filepath.Glob(filepath.Join(rootDirectory, pattern))
		require.NoError(t, err)
		require.NotEmpty(t, matches)
		paths = append(paths, matches...)
	}
	return paths
}

// completeExample turns a part of a jobs file into a whole one.
func completeExample(example string) string {
	switch {
	case topLevelSetting.MatchString(example):
	case strings.HasPrefix(example, "- "):
		example = "jobs:\n" + example
	default: // settings of one job
		example = "jobs:\n- name: example\n  query: SELECT id FROM example\n  warmup: {key: 'example:{id}', ttl: 1h}\n  " +
			strings.ReplaceAll(example, "\n", "\n  ") + "\n"
	}
	return example
}

func TestEveryYAMLBlockIsValid(t *testing.T) {
	t.Parallel()
	examplePath, exampleCount := filepath.Join(t.TempDir(), "jobs.yaml"), 0
	for _, path := range listPages(t) {
		for _, block := range codeBlock.FindAllStringSubmatch(readText(t, path), -1) {
			if language := block[1]; language != "yaml" {
				assert.False(t, language == "yml" || topLevelSetting.MatchString(block[2]), "%s: mark this block as yaml:\n%s", path, block[2])
				continue
			}
			exampleCount++
			require.NoError(t, os.WriteFile(examplePath, []byte(completeExample(block[2])), 0o600))
			_, err := jobs.LoadConfigFor(examplePath, jobs.RequireNoServers)
			assert.NoError(t, err, "%s:\n%s", path, block[2])
		}
	}
	require.Positive(t, exampleCount)
}

// checkLink resolves target, a path with an optional anchor, from directory. An empty path means sourcePath.
func checkLink(t *testing.T, sourcePath, directory, target string) {
	t.Helper()
	path, anchor, hasAnchor := strings.Cut(target, "#")
	if path == "" {
		path = sourcePath
	} else {
		path = filepath.Join(directory, path)
	}
	if _, err := os.Stat(path); !assert.NoError(t, err, "%s links to %s", sourcePath, target) || !hasAnchor {
		return
	}
	assert.Contains(t, listAnchors(t, path), anchor, "%s links to %s", sourcePath, target)
}

// anchorsByPath caches listAnchors, since many links lead to the same page.
var anchorsByPath sync.Map

func listAnchors(t *testing.T, path string) (anchors []string) {
	if cached, ok := anchorsByPath.Load(path); ok {
		return cached.([]string)
	}
	for _, match := range heading.FindAllStringSubmatch(codeBlock.ReplaceAllString(readText(t, path), ""), -1) {
		anchors = append(anchors, strings.ReplaceAll(nonAnchorCharacters.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	anchorsByPath.Store(path, anchors)
	return anchors
}

func TestEveryLinkResolvesAndTheReadmeListsEveryPage(t *testing.T) {
	t.Parallel()
	readme := readText(t, filepath.Join(rootDirectory, "README.md"))
	for _, path := range listPages(t) {
		prose := codeSpan.ReplaceAllString(codeBlock.ReplaceAllString(readText(t, path), ""), "")
		for _, match := range link.FindAllStringSubmatch(prose, -1) {
			if !strings.Contains(match[1], "://") {
				checkLink(t, path, filepath.Dir(path), match[1])
			}
		}
		if name := strings.TrimPrefix(path, rootDirectory+"/"); name != "README.md" {
			assert.True(t, strings.Contains(readme, "]("+name+")"), "README.md has no link to %s", name)
		}
	}
}

func TestEveryPageThatTheCodeNamesExists(t *testing.T) {
	t.Parallel()
	sourceFile, referenceCount := regexp.MustCompile(`\.(go|yaml|json|html|js|service)$`), 0
	require.NoError(t, filepath.WalkDir(rootDirectory, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && path != rootDirectory && (strings.HasPrefix(entry.Name(), ".") || entry.Name() == "dist") {
			return fs.SkipDir
		}
		if !entry.Type().IsRegular() || !sourceFile.MatchString(path) {
			return nil
		}
		for line := range strings.Lines(readText(t, path)) {
			if !strings.Contains(line, "docs/") { // far cheaper than pageReference under the race detector
				continue
			}
			for _, target := range pageReference.FindAllString(line, -1) {
				referenceCount++
				checkLink(t, path, rootDirectory, target)
			}
		}
		return nil
	}))
	require.Positive(t, referenceCount)
}
