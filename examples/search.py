"""Searches a folder, or the vectors of `glisk batch --embed`: python search.py FOLDER QUERY"""

import sys

import glisk

for result in glisk.search(*sys.argv[1:], top=5):
    print(f"{result.score:.3f}", result.file, result.page or "")
