"""The web app, the OpenEnv server and live delegation."""
