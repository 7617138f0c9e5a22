"""Compare groups: confounds, effect sizes and the location of differences."""
