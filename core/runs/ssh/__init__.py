"""Both ends of a link to a run on another machine."""
