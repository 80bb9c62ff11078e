
import os, pickle, sys
import helper
with open(os.path.join(os.environ["HOME"], "runs"), "a") as runs:
    runs.write(os.path.basename(sys.argv[1]) + "\n")
made = {"device": os.environ.get("DEV"), "helper": helper.VALUE, "sources": [open(p).read() for p in sys.argv[2:]]}
with open(sys.argv[1], "wb") as output:
    pickle.dump(made, output)
