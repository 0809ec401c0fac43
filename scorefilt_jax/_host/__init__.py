"""What every verb does around compiled code: checks, labels, batches, progress and warnings."""
