"""Python runs this at the start of every process that a test starts."""

import os

import quick
import swallowed

quick.collect_less()
if os.path.exists(os.environ.get(swallowed.VARIABLE, "")):
    swallowed.collect()
