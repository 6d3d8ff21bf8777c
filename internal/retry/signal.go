package retry

// SendSignal wakes the loop that receives from channel, which has a capacity of 1. It never blocks.
func SendSignal(channel chan<- struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}
