// Numeric functions that `Math` lacks.

/** Limit `value` to the interval [`min`, `max`]. */
export const clamp = (value, min, max) => Math.min(max, Math.max(min, value));
