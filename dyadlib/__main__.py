from dyadlib.cli import main

raise SystemExit(main())
