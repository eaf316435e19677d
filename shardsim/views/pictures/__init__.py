"""Results as `Drawing`s, which a template turns into SVG."""
