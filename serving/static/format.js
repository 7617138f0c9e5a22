// String formatting of numbers and base64 images.

/** Format `count` and `noun`, with a plural "s" unless `count` is 1: "1,200 specimens". */
export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Format `fraction` as an integer percentage. */
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

/** Format `value` with one decimal place and a Unicode minus sign. */
export const formatDecimal = (value) => (Math.round(10 * value) / 10).toFixed(1).replace("-", "−");

/** Return the data URL of a base64-encoded PNG image. */
export const toPngUrl = (base64) => `data:image/png;base64,${base64}`;

/** Return the data URL of a base64-encoded JPEG image. */
export const toJpegUrl = (base64) => `data:image/jpeg;base64,${base64}`;
