package state

import "time"

// SwitchFailure is why a daemon cannot make the switch for Moment.
type SwitchFailure struct {
	Moment time.Time `json:"moment"`
	// Error may contain row data.
	Error string `json:"error"`
}
