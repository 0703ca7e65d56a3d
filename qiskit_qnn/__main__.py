from qiskit_qnn.cli import main

raise SystemExit(main())
