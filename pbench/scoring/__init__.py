"""Works out the figures of runs, and sets them beside each other and beside the published ones."""
