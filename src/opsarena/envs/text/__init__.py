"""Text tasks: environments that take a language model's own words."""
