"""A language model as a policy."""

import logging

# When imported, bitsandbytes warns that it lacks an inference kernel that we turn off anyway.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
