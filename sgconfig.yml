# `ast-grep scan` checks the direction of the C++ includes.
ruleDirs: [.ast-grep]
languageGlobs:
  cpp: ["*.h", "*.cu"]
