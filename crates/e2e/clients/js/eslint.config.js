import js from "@eslint/js";

// tsc finds undefined names, and knows the globals of browsers and of Node.
export default [js.configs.recommended, { rules: { "no-undef": "off" } }];
