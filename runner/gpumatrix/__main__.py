import sys

from gpumatrix.cli import main

sys.exit(main())
