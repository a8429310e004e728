"""The ports that every back end implements, and how records become rows."""
