"""These modules are imported inside inference servers, directly from this folder and without rlcore."""
