# Model-written. `latency` is the mean time of one call, in seconds.
specialists:
  frontend_react:
    description: Builds React components, hooks, pages, CSS and client-side state in the browser.
    latency: 3.0
  backend_api:
    description: Implements server-side REST API endpoints, request handlers, webhooks and background jobs.
    latency: 3.5
  database_architect:
    description: Designs SQL database schemas, tables, indexes and migrations, and tunes slow queries.
    latency: 4.0
  devops_engineer:
    description: Runs CI/CD pipelines, Docker containers, Kubernetes deployments, cloud infrastructure and monitoring.
    latency: 4.0
  security_analyst:
    description: Audits security, finds vulnerabilities and attacks, and reviews authentication and encryption.
    latency: 4.5
  product_strategist:
    description: Sets the product roadmap, pricing, priorities and success metrics from market and competitor research.
    latency: 3.0
  ux_designer:
    description: Designs wireframes, mockups, prototypes and user flows, and runs usability studies.
    latency: 3.0
  tech_writer:
    description: Writes and edits documentation, guides, tutorials, manuals and release notes.
    latency: 2.5
