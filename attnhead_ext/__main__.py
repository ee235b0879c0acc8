from attnhead_ext.cli import main

raise SystemExit(main())
