"""Python runs this at the start of every process that a test starts."""

import os

import swallowed

if os.path.exists(os.environ.get(swallowed.VARIABLE, "")):
    swallowed.collect()
