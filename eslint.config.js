import { existsSync } from "node:fs";
import path from "node:path";

import js from "@eslint/js";
import { defineConfig, includeIgnoreFile } from "eslint/config";
import { importX } from "eslint-plugin-import-x";
import globals from "globals";

const SHARED_PREFIX = "./shared/";
const SHARED_DIRECTORY = path.join(import.meta.dirname, "serving/static");

/** Resolve as the browser does: relative paths only, with `SHARED_DIRECTORY` at ./shared/. */
function resolveImport(specifier, importerPath) {
  const modulePath = specifier.startsWith(SHARED_PREFIX)
    ? path.join(SHARED_DIRECTORY, specifier.slice(SHARED_PREFIX.length))
    : path.join(path.dirname(importerPath), specifier);
  return { found: specifier.startsWith("./") && existsSync(modulePath), path: modulePath };
}

export default defineConfig(
  includeIgnoreFile(path.join(import.meta.dirname, ".gitignore")),
  js.configs.recommended,
  {
    ignores: ["eslint.config.js"],
    extends: [importX.flatConfigs.errors],
    languageOptions: { ecmaVersion: "latest", globals: globals.browser },
    settings: {
      "import-x/resolver-next": [{ interfaceVersion: 3, name: "pages", resolve: resolveImport }],
    },
    rules: {
      // Without this, an undeclared local with one of these names resolves to a `window` property.
      "no-restricted-globals": [
        "error",
        "close",
        "event",
        "length",
        "name",
        "open",
        "parent",
        "status",
        "top",
      ],
      "no-shadow": "error",
      "prefer-const": "error",
    },
  },
);
