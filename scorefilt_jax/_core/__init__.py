"""Building blocks that know nothing of any particular filter."""
