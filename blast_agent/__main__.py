from blast_agent.cli.app import main

main()
