import glob, os, pickle, sys
import helper
with open(os.path.join(os.environ["HOME"], "runs"), "a") as runs:
    runs.write(os.path.basename(sys.argv[1]) + "\n")
cameras = [open(path).read() for path in sorted(glob.glob("cameras/*.txt"))]
made = [helper.VALUE, cameras, os.path.exists("data.txt"), os.path.exists("absent.txt"), bool(open("notes.txt").read())]
with open(sys.argv[1], "wb") as output:
    pickle.dump(made, output)
