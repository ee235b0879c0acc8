from attnhead_ext.selfcheck import worker

worker.main()
