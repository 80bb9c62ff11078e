"""Names that separate processes must agree on."""

# The lines of a child's log that are meant for the user.
PHASE = "prebuilt-phase: "
NOTICE = "prebuilt-notice: "

STAGE_PREFIX = ".prebuilt-stage-"

# In a recipe's command, what differs between machines.
ROOT, STAGE, HOME = "@ROOT@", "@STAGE@", "@HOME@"
